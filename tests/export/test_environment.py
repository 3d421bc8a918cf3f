import pytest

from otel_lens.export import check_endpoints, environment
from otel_lens.model import LensError


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize(
    "name, value",
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "ftp://127.0.0.1"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:99999"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://[::1"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://a..b"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1/a b"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://me:secret@127.0.0.1"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://me:secret@127.0.0.1:port"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "thrift\x1b[2J"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer secret"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=secret%0D%0Ab: c"),
        ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "é=secret"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zip"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "-1"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such.pem"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", __file__),
        ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", __file__),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", __file__),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "often"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "nan"),
        ("OTEL_RESOURCE_ATTRIBUTES", "a=1,b"),
    ],
)
def test_a_bad_value_is_named_at_once_without_its_secret(receiver, start, setenv, tmp_path, name, value):
    setenv(OTEL_EXPORTER_OTLP_ENDPOINT=receiver.endpoint.replace("http", "https"))
    setenv(**{name: value})
    with pytest.raises(LensError, match=name) as raised:
        start(output=tmp_path / "recording")
    assert "secret" not in str(raised.value)
    assert str(raised.value).isprintable()
    assert list(tmp_path.iterdir()) == []
    assert [str(problem) for _, problem in check_endpoints(1)] == [str(raised.value)]


def test_http_needs_a_scheme_and_grpc_takes_tls_without_one(setenv):
    setenv(OTEL_EXPORTER_OTLP_ENDPOINT="localhost:4317")
    with pytest.raises(LensError, match="like http://localhost:4318"):
        environment.endpoints()
    setenv(OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert str(environment.endpoints()[0]) == "https://localhost:4317"


@pytest.mark.parametrize("value, seconds", [("", 10), ("2500", 2.5), ("100", 0.1), ("30", 30), ("0", 3600)])
def test_the_timeout(setenv, value, seconds):
    setenv(OTEL_EXPORTER_OTLP_TIMEOUT=value)
    assert environment.endpoints()[0].timeout_s == seconds


def test_another_exporter_turns_a_signal_off_with_a_warning(setenv, caplog):
    setenv(OTEL_TRACES_EXPORTER="console")
    assert [endpoint.otlp_signal for endpoint in environment.endpoints()] == ["metrics"]
    assert "OTEL_TRACES_EXPORTER" in caplog.text
