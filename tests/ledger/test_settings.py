"""Redis URLs as people write them, and the errors for those that cannot work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdproxy.ledger.keys import key_name
from pdproxy.ledger.settings import RedisSettings
from pdproxy.ledger.store import Ledgers
from pdproxy.ledger.url import Login, parse_url


@pytest.mark.parametrize(
    ("text", "topology", "addresses", "db"),
    [
        ("redis://r", "standalone", [("r", 6379)], 0),
        (" REDIS://R:7000/2/\r\n", "standalone", [("r", 7000)], 2),
        ("rediss://[::1]:7000/", "standalone", [("::1", 7000)], 0),
        ("redis+sentinel://a,b:5000/main/4", "sentinel", [("a", 26379), ("b", 5000)], 4),
        ("rediss+cluster://a:1, b/0", "cluster", [("a", 1), ("b", 6379)], 0),
    ],
)
def test_the_url_chooses_the_servers(text, topology, addresses, db):
    url = parse_url(text)
    assert (url.topology, list(url.addresses), url.db) == (topology, addresses, db)
    assert (url.tls is not None) == text.startswith("rediss")


def test_passwords_are_unescaped_and_never_shown():
    text = "redis+sentinel://me:se:c@r%2Fet@a/main?sentinel_password=a+b%26c"
    url = parse_url(text)
    assert (url.login, url.sentinel_login) == (Login("me", "se:c@r/et"), Login(None, "a+b&c"))
    assert "se:c" not in f"{url}{RedisSettings(redis_url=text)}"


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("r:6379", "redis://HOST"),
        ("http://:secret@r", "redis://HOST"),
        ("redis://:secret@", "lacks a host"),
        ("redis://:secret@r:port", "HOST:PORT"),
        ("redis://:secret/x@r", "%2F"),
        ("redis://me:secret?x@r", "%3F"),
        ("redis://:secret#x@r", "%23"),
        ("redis://secret@r", ":PASSWORD@"),
        ("redis://:secret@r/main", "must be a number"),
        ("redis://:secret@a,b", "redis\\+cluster"),
        ("redis+sentinel://:secret@a", "MASTER_NAME"),
        ("redis+cluster://:secret@a/1", "only database 0"),
        ("redis://r?password=secret", "does not apply"),
        ("rediss://:secret@r?ssl_ca_certs=/no/such.pem", "ssl_ca_certs must name readable PEM"),
    ],
)
def test_a_bad_url_names_the_fix_but_not_the_password(text, fix):
    with pytest.raises(ValueError, match=fix) as raised:
        RedisSettings(redis_url=text)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("prefix", ["", "a{b}", "a\nb"])
def test_a_prefix_cannot_choose_the_slot(prefix):
    with pytest.raises(ValueError, match="without braces"):
        RedisSettings(redis_prefix=prefix)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.lists(st.text("a:{}%/ \ud83d", max_size=3), min_size=1, max_size=3), min_size=2, max_size=2)
)
def test_different_names_get_different_keys(names):
    first, second = (key_name("p", *name) for name in names)
    assert (first == second) == (names[0] == names[1])
    assert first.isascii()
    assert first.count("{") == first.count("}") == 1


async def test_an_empty_url_means_memory():
    ledgers = Ledgers(RedisSettings(redis_url=" "))
    await ledgers.start()
    assert ledgers.open("pool") is ledgers.open("pool")
    assert (ledgers.status()["backend"], ledgers.synced, ledgers.client) == ("memory", True, None)
    await ledgers.close()
