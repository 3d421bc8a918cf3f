import pytest
from lab import lens

from otel_lens import config
from otel_lens.model import LensError
from otel_lens.sensor.catalog import PROBES

FILE = """
probes = ["tcp"]

[spans]
level = "verdicts"  # caf\u00e9
per_second = 7

[verdicts.disk_slow]
caution = "30ms"
"""


@pytest.fixture
def load(tmp_path):
    def load(content="", environment=None, defaults=None, **flags):
        (file := tmp_path / "lens.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return config.load(file, environment or {}, flags, defaults or {})

    return load


def test_each_layer_overrides_the_one_before(load):
    assert load()["spans.per_second"] == 100
    assert load(defaults=config.RUN_DEFAULTS)["spans.per_second"] == 5000
    settings = load(
        FILE, {"OTEL_LENS_SPANS_LEVEL": "off", "OTEL_LENS_LOADER": "bcc"}, loader="libbpf", output=None
    )
    assert (settings["spans.per_second"], settings["spans.level"], settings["loader"]) == (7, "off", "libbpf")
    assert settings["verdicts.disk_slow.caution"] == 30_000_000


def test_the_file_can_be_named_by_a_variable(tmp_path):
    (tmp_path / "lens.toml").write_text(FILE)
    assert config.load(None, {"OTEL_LENS_CONFIG": f"{tmp_path}/lens.toml"}, {}, {})["spans.per_second"] == 7


def test_a_file_saved_on_windows_gives_the_same_settings(load):
    assert load("\ufeff" + FILE.replace("\n", "\r\n\r\n")) == load(FILE)


def test_named_probes_must_load_and_default_ones_need_not(load):
    default = load()["probes"]
    assert (default["block"], default["tcp"]) == (False, False)
    assert load(probes="+tcp")["probes"] == {**default, "tcp": True}
    assert load(probes="tcp")["probes"] == {**{n: False for n, p in PROBES.items() if p.always}, "tcp": True}
    assert load(probes="all")["probes"] == dict.fromkeys(PROBES, False)


def test_the_variables_of_a_kubernetes_service_are_not_settings(load):
    injected = ("OTEL_LENS_SERVICE_HOST", "OTEL_LENS_SERVICE_PORT_HTTP", "OTEL_LENS_AGENT_PORT_4317_TCP_ADDR")
    assert load(environment=dict.fromkeys(injected, "1")) == load()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[verdicts.net_connect_fail]\ncation = 5", "The nearest is `verdicts.net_connect_fail.caution`"),
        ("[verdicts.disk_slow]\ncaution = 10", "with its unit"),
        ("[verdicts.disk_slow]\ncaution = 10ms", "line 2"),
        ("[spans]\nper_second = -1", "a number from 0"),
        ("[spans]\nper_second = true", "a number from 0"),
        ("[spans]\nlevel = ['all']", "one of off, verdicts"),
        ("spans = 1", "`spans` is no setting"),
        ("probes = []", "probes from"),
        ("spans.per_second = 0x" + "f" * 4000, "too long a number"),
        ("output = 3", "a file's path"),
        (FILE.encode("utf-16"), "Save it as UTF-8"),
        ("x = " + "[" * 5000, "not valid TOML"),
        ("#" * (config.MOST_BYTES + 1), "over 1 MiB"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_mistakes_name_the_file_and_the_remedy(load, content, words):
    with pytest.raises(LensError) as raised:
        load(content)
    assert "lens.toml" in str(raised.value)
    assert words in str(raised.value)


OVERRIDES = """
[[overrides]]
workload = ["backup", "batch-*"]
device = "sd*"
verdicts.disk_slow.caution = "80ms"

[[overrides]]
peer = "10.2.0.0/16"
[overrides.verdicts.net_connect_fail]
enabled = false
"""


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[overrides]\npeer = 'a'", "Begin each with [[overrides]]"),
        ("[[overrides]]\npeer = 'a'", "override 1 is incomplete"),
        ("[[overrides]]\nverdicts.crash.enabled = false", "override 1 is incomplete"),
        (OVERRIDES + "[[overrides]]\npear = 'a'", "override 3: `pear` is no setting. The nearest is `peer`"),
        (OVERRIDES.replace("/16", "/33"), "override 2: `peer` cannot be '10.2.0.0/33'"),
        (OVERRIDES.replace('"sd*"', "0"), "a name in quotes"),
        (OVERRIDES.replace('"80ms"', "80"), "with its unit"),
        (OVERRIDES.replace("verdicts.disk_slow.caution", "block.slow"), "Move it above the first"),
        (OVERRIDES.replace("[[overrides]]", "[[override]]", 1), "The nearest is `overrides`"),
        (OVERRIDES * 51, "over 100 overrides"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_wrong_override_is_named(load, content, words):
    with pytest.raises(LensError) as raised:
        load(content)
    assert words in str(raised.value)


def test_the_config_command_names_each_source_and_prints_a_file_that_loads(tmp_path, load):
    (file := tmp_path / "given.toml").write_text(FILE + OVERRIDES)
    variables = {
        "OTEL_LENS_TCP_SLOW": "1s",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_HEADERS": "key=secret",
    }
    printed = lens.call("config", "--config", file, "--lang=ja", env=variables, check=True).stdout
    sources = {line.split()[0]: line.rpartition("# ")[2] for line in printed.splitlines() if line}
    assert (sources["lang"], sources["tcp.slow"]) == ("--lang", "OTEL_LENS_TCP_SLOW")
    assert (sources["spans.level"], sources["block.slow"]) == (str(file), "default")
    assert "http://127.0.0.1:1/v1/traces" in printed and "secret" not in printed
    assert load(printed) == load(FILE + OVERRIDES, variables, lang="ja")


def override(where, kind):
    return f"[[overrides]]\n{where}\nverdicts.{kind}.enabled = false\n"


def mistakes(tmp_path, content):
    (file := tmp_path / "lens.toml").write_text(content)
    return [str(mistake) for mistake in config.mistakes(config.resolve(file, {}, {}, {}))]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (override("device = 'eth0'", "net_retrans"), "has no `device`. Choose it by `workload` or `peer`"),
        (override("peer = '10.0.0.7'", "disk_slow"), "has no `peer`"),
        (override("workload = 'a'\ndevice = '*'", "crash"), "has no `device`"),
        (override("peer = 'db.internal'", "net_connect_fail"), "by their addresses"),
        (override("peer = 'db:5432'", "net_connect_fail"), "by their addresses"),
        (override("device = '/dev/sda'", "disk_slow"), 'such as "sda"'),
        (override("device = 'sda'", "fsync_slow"), "mount points"),
        (override("device = '/scratch/'", "small_io"), "mount points"),
        (override("workload = 'a'", "crash") + override("workload = ['a', 'b']", "crash"), "as override 2"),
    ],
)
def test_an_override_that_can_never_apply_is_a_mistake(tmp_path, content, words):
    (mistake,) = mistakes(tmp_path, content)
    assert "override 1 never applies" in mistake and words in mistake


def test_overrides_that_can_apply_are_no_mistake(tmp_path):
    peers = "10.0.0.7", "*:6379", "10.0.*", "[fd00::7]:6379", "fd00::/64", "::1", "fd*"
    content = [override(f"peer = '{peer}'", "net_connect_fail") for peer in peers]
    content += [
        override("device = ['sda', '/']", kind) for kind in ("disk_slow", "fsync_slow", "time_budget")
    ]
    content += [override("peer = '*.internal'", "dns_fail"), override("device = 'GPU 0'", "vram_full")]
    content += [override("workload = ['a', 'b']", "crash"), override("workload = 'a'", "crash")]
    assert mistakes(tmp_path, "".join(content)) == []


def test_such_a_file_loads_with_a_warning_and_fails_the_config_command(tmp_path):
    (file := tmp_path / "lens.toml").write_text(override("device = 'eth0'", "net_retrans"))
    checked, used = (lens.call(*words, "--config", file) for words in (["config"], ["explain", "crash"]))
    assert checked.returncode and not used.returncode
    assert checked.stderr.count("never applies") == used.stderr.count("never applies") == 1
