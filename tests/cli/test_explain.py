import io
import re

import pytest
from lab import lens

from otel_lens import config
from otel_lens.lang import LANGUAGES, translator
from otel_lens.report.explain import explain, explanations, terminal
from otel_lens.semconv import VERDICT_KINDS
from otel_lens.verdicts.catalog import RULES

DEFAULTS = config.load(None, {}, {}, {})


def shown(kind, lang="en", settings=DEFAULTS):
    file, _ = io.StringIO(), translator(lang)
    terminal.show_kind(file, kind, explain(kind, settings, config.SETTINGS, _), _)
    return file.getvalue()


def test_every_kind_has_an_explanation():
    assert set(explanations()) == set(VERDICT_KINDS) == set(RULES), "Add it to the signal's explain.toml"


@pytest.mark.parametrize("lang", LANGUAGES)
def test_every_page_has_a_meaning_a_rule_and_every_next_step(lang):
    _ = translator(lang)
    for kind, told in explanations().items():
        text = shown(kind, lang)
        assert RULES[kind].measure or told.when or told.level, kind
        assert _(VERDICT_KINDS[kind].doc) in text and _(told.means) in text and _(told.when) in text
        for wording in RULES[kind].wording.values():
            assert re.sub(r"\{(\w+)[^}]*\}", r"<\1>", _(wording.next_step)) in text


def test_the_limits_are_those_in_force(tmp_path):
    assert re.search(r"Caution +10 ms \(verdicts.disk_slow.caution\)\n +Warning +100 ms", shown("disk_slow"))
    file = tmp_path / "lens.toml"
    file.write_text(
        'verdicts.disk_slow.caution = "1234.5ms"\n'
        '[[overrides]]\ndevice = "sd*"\nverdicts.disk_slow.enabled = false\n'
        '[[overrides]]\nworkload = "db"\nverdicts.disk_error.caution = 7\n'
    )
    text = lens.call("explain", "disk_slow", "--config", file).stdout
    assert re.search(r"Caution +1.2345 s .*\n +Warning +1.2345 s", text)
    assert re.findall(r"Override +(.*)", text) == ['enabled = false for device = ["sd*"]']


def test_it_says_why_a_kind_is_never_given():
    assert "--probes +dns" in shown("dns_slow") and "--probes +" not in shown("net_retrans")
    settings = config.load(None, {"OTEL_LENS_VERDICTS_DNS_SLOW_ENABLED": "false"}, {"probes": "+dns"}, {})
    text = shown("dns_slow", settings=settings)
    assert "turned off by `verdicts.dns_slow.enabled`" in text and "--probes +dns" not in text


def test_it_needs_no_privileges_and_speaks_japanese():
    bare = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    result = lens.call("explain", "gpu_stalled", "--lang", "ja", prefix=bare)
    assert re.search(r"\n判定条件\n(.*\n)+ +注意 +30 秒", result.stdout), result.stderr


def test_with_no_kind_it_lists_them():
    listed = dict(re.findall(r"^(\w+)  +(.+)", lens.call("explain").stdout, re.M))
    assert listed == {kind: VERDICT_KINDS[kind].doc for kind in RULES}


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [("disk-slwo", "Try `disk_slow`;"), ("OOM", "Try `oom_kill`;"), ("\x1b[2Jqq", "lists them")],
    ids=["misspelt", "part", "unlike any"],
)
def test_a_wrong_kind_gets_the_nearest(wrong, advice):
    result = lens.call("explain", wrong)
    assert (result.returncode, result.stdout) == (1, "")
    assert advice in result.stderr and "\x1b" not in result.stderr
