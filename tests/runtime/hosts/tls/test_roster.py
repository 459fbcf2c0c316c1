"""Keys, and rosters as people type them."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from mpcpack import join
from mpcpack.cli import main
from mpcpack.runtime.hosts.tls import keys, links
from mpcpack.runtime.hosts.tls.roster import load_roster, parse_address


def mpcpack(*arguments, **variables):
    return CliRunner().invoke(main, list(map(str, arguments)), env=variables)


def test_a_key_is_its_owners_alone_and_is_never_overwritten(tmp_path):
    key, certificate = tmp_path / "dave.key", tmp_path / "dave.crt"
    made = mpcpack("keygen", tmp_path / "dave")
    assert keys.fingerprint(keys.read_certificate(certificate)) in made.output
    assert key.stat().st_mode & 0o777 == 0o600
    first = key.read_bytes()
    certificate.unlink()
    again = mpcpack("keygen", tmp_path / "dave")
    assert (again.exit_code, key.read_bytes(), certificate.exists()) == (1, first, False)
    assert "never overwritten" in again.output


def test_a_folder_that_is_missing_is_named(tmp_path):
    assert "There is no folder" in mpcpack("keygen", tmp_path / "keys" / "dave").output


def test_a_name_may_be_any_line_of_text(sides):
    name = "Zo\xeb\xa0\U0001f469\u200d\U0001f527"
    sides.roster.write_text(sides.roster.read_text().replace('"bob"', f'"{name}"'), "utf-8")
    assert load_roster(sides.roster, sides.key("bob")).own.name == name


def test_the_key_tells_the_rank(sides):
    ranks = [load_roster(sides.roster, sides.key(name)).rank for name in ("bob", "carol", "alice")]
    assert ranks == [1, 2, 0]


def test_a_key_that_others_can_read_gets_a_warning(sides, caplog):
    sides.key("bob").chmod(0o644)
    load_roster(sides.roster, sides.key("bob"))
    assert "chmod 600" in caplog.text


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"', "'").replace("\n", "  # agreed\n\t"),
        lambda text: text.replace('= "', '= " ').replace("[dealer]", "[[dealer]]"),
        lambda text: text[text.index("[dealer]") :] + text[: text.index("[dealer]")],
    ],
)
def test_a_roster_means_the_same_however_it_was_saved(sides, retype):
    facts = load_roster(sides.roster, sides.key("bob")).facts()
    sides.roster.write_bytes(retype(sides.roster.read_text()).encode())
    assert load_roster(sides.roster, sides.key("bob")).facts() == facts


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("address", "adress", r"rank 0 \(alice\): unknown key 'adress'. Did you mean 'address'"),
        ("dealer", "Dealer", "Did you mean 'dealer'"),
        ("party", "parties", "Did you mean 'party'"),
        (r"\[\[party\]\]", "[party]", r"Begin each party with \[\[party\]\]"),
        (r":\d+", "", "'127.0.0.1' has no port"),
        (r":\d+", ":70000", "from 1 to 65535"),
        (r":\d+", ":7001", "alice and bob have the same address"),
        ("127.0.0.1", "0.0.0.0", "--listen"),
        ("127.0.0.1", "2001:db8::1", r'for IPv6, "\[2001:db8::1\]:7001"'),
        ("127.0.0.1", "https://localhost", "is not of the form"),
        ("127.0.0.1", "127.0.1", "is not of the form"),
        ('"bob"', "\u201cbob\u201d", "(?s)line 7.*straight quotes"),
        ("name ", "name\xa0", "(?s)line 2.*invisible character"),
        ("^", "```toml\n", "(?s)line 1.*A line is a"),
        ('"bob"', '"alice"', "'alice' is listed twice"),
        ('"bob"', "2", "must be a line of text"),
        ('name = "carol"', "", "the dealer: the name is missing"),
        ("bob.crt", "alice.crt", "alice and bob have the same certificate"),
        ("bob.crt", "bob.cert", "Cannot read the certificate .*bob.cert"),
        ("bob.crt", "bob.key", "holds a private key"),
        ("bob.crt", "roster.toml", "is not a certificate"),
        ("alice.crt", "mallory.crt", "belongs to none of the certificates"),
        ("(?s).*", "", "lists 0 parties"),
    ],
)
def test_a_mistake_in_a_roster_is_named(sides, old, new, cause):
    sides.roster.write_text(re.sub(old, new, sides.roster.read_text()))
    with pytest.raises(ValueError, match=cause):
        load_roster(sides.roster, sides.key("alice"))


@pytest.mark.parametrize(
    ("text", "address"),
    [("Alice.Example:1", ("alice.example", 1)), ("[::1]:7001", ("::1", 7001))],
)
def test_addresses_may_be_names_or_ipv6(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 0}, "A seed is refused"),
        ({"transport": "gloo"}, "TLS"),
        ({"provider": "TFP"}, "has a dealer, carol"),
        ({"listen": "7001"}, "listen: the address"),
        ({"key": "alice.crt"}, "not a private key"),
        ({"provider": "2PC"}, "has a dealer, carol"),
        ({"roster": "three.toml"}, r"add a \[dealer\].*--provider TFP"),
        ({"roster": "two.toml", "engine": "crypten"}, "--provider TFP"),
        ({"roster": "two.toml", "provider": "TTP"}, "has no dealer"),
        ({"roster": "three.toml", "config": {"mpc.provider": "TFP"}}, "--provider TFP"),
    ],
)
def test_an_unsafe_or_impossible_start_is_refused(sides, monkeypatch, options, cause):
    monkeypatch.chdir(sides.folder)
    sides.write_roster("two.toml", dealer=None)
    sides.write_roster("three.toml", ("alice", "bob", "carol"), dealer=None)
    with pytest.raises(ValueError, match=cause):
        join(print, **{"roster": "roster.toml", "key": "alice.key", **options})


def test_an_expired_certificate_in_the_roster_is_named_at_once(sides):
    key = serialization.load_pem_private_key(sides.key("bob").read_bytes(), None)
    (sides.folder / "bob.crt").write_bytes(keys.certify(key, datetime.now(UTC) - timedelta(4000)))
    with pytest.raises(ValueError, match=r"rank 1 \(bob\) expired on"):
        join(print, roster=sides.roster, key=sides.key("alice"))


@pytest.mark.parametrize(
    "resave",
    [
        lambda pem: b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"),
        lambda pem: b"".join(b"  " + line for line in pem.splitlines(keepends=True)),
        lambda pem: pem.replace(b"\n", b" "),
    ],
    ids=["notepad", "indented", "one line"],
)
def test_a_certificate_that_is_read_is_also_taken_by_tls(sides, resave):
    path = sides.folder / "bob.crt"
    before = keys.read_certificate(path)
    path.write_bytes(resave(path.read_bytes()))
    roster = load_roster(sides.roster, sides.key("bob"))
    links.tls_context(roster, roster.peers, as_server=True)
    assert roster.own.certificate == before


def test_a_certificate_for_server_use_only_is_named_at_once(sides):
    key = serialization.load_pem_private_key(sides.key("bob").read_bytes(), None)
    name, now = x509.Name.from_rfc4514_string("CN=bob"), datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(key, hashes.SHA256())
    )
    (sides.folder / "bob.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    with pytest.raises(ValueError, match=r"\(bob\) is not for both server and client use"):
        join(print, roster=sides.roster, key=sides.key("alice"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--roster roster.toml", "--roster needs --key"),
        ("--key alice.key -n 2", "--key needs --roster"),
        ("--roster roster.toml --key alice.key --rank 0", "--rank does not go with --roster"),
        ("--roster roster.toml --key alice.key --secret s", "--secret does not go with --roster"),
        ("--roster roster.toml --key alice.key --seed 1", "A seed is refused"),
        ("--roster roster.toml --key alice.key", "Name the SCRIPT"),
    ],
)
def test_flags_that_do_not_fit_are_named_and_a_schedulers_variables_are_not(
    sides, monkeypatch, arguments, cause
):
    monkeypatch.chdir(sides.folder)
    result = mpcpack("party", *arguments.split(), RANK="5", WORLD_SIZE="9", MASTER_PORT="1")
    assert result.exit_code == 2
    assert cause in result.output
