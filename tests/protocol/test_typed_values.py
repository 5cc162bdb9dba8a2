import pytest

from layerswarm.common.errors import LocalError
from layerswarm.common.units import parse_range, parse_rate, parse_size
from layerswarm.protocol.transport.address import Address, Locality, locality_of


@pytest.mark.parametrize("text", ["host.example:7447", "[::1]:80", f"{'a' * 64}@10.0.0.1:0"])
def test_addresses_survive_printing(text):
    assert str(Address.parse(f" {text.upper()} ")) == text


@pytest.mark.parametrize("text", ["host", "host:", ":1", "host:70000", "abc@host:1", "http://host:1", "a/b:1", "::1:2"])
def test_what_is_no_address_is_refused_with_an_example(text):
    with pytest.raises(LocalError, match="HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize(
    ("ip", "locality"),
    [
        ("8.8.8.8", Locality.PUBLIC),
        ("192.168.1.2", Locality.PRIVATE),
        ("100.64.0.1", Locality.PRIVATE),
        ("127.0.0.9", Locality.LOOPBACK),
        ("::ffff:127.0.0.1", Locality.LOOPBACK),
        ("169.254.1.1", Locality.FORBIDDEN),
        ("0.0.0.0", Locality.FORBIDDEN),
    ],
)
def test_locality(ip, locality):
    assert locality_of(ip) == locality


@pytest.mark.parametrize(("text", "size"), [("8GB", 8e9), ("8 GiB", 2**33), ("8g", 8e9), ("1.5gb", 1.5e9)])
def test_sizes_parse_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["8", "GB", "1,5GB", "-1GB"])
def test_an_unclear_size_is_refused_with_an_example(text):
    with pytest.raises(LocalError, match="8GB"):
        parse_size(text)


def test_a_proxys_url_keeps_its_path_and_takes_no_query_or_parent_folder():
    assert str(Address.parse("WSS://Example.org:443/My/node/")) == "wss://example.org/My/node"
    assert Address.parse("ws://[::1]").port == 80
    for text in ("wss://host/a?b", "wss://host/../a", "wss://user:word@host", "host:1/a"):
        with pytest.raises(LocalError):
            Address.parse(text)


@pytest.mark.parametrize("text", ["20Mbit", "20 Mbps", "20mbit/s", "2.5MB/s", "2500 kB"])
def test_rates_parse_as_people_type_them(text):
    assert parse_rate(text) == 2.5e6


@pytest.mark.parametrize("text", ["20", "20M", "20mb", "fast"])
def test_a_rate_that_could_be_bits_or_bytes_is_refused_with_an_example(text):
    with pytest.raises(LocalError, match="20Mbit"):
        parse_rate(text)


def test_ranges():
    assert parse_range(" 3 : 10") == (3, 10)
    with pytest.raises(LocalError, match="A:B"):
        parse_range("3-10")
