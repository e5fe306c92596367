"""Kubeconfigs and credentials are read by kubectl's rules."""

import json
import sys

import pytest
import yaml

from gpusteward.kube.config import AccessError, Cluster, ConnectionFlags, Exec, User, resolve
from gpusteward.kube.credentials import Credentials
from gpusteward.kube.transport import proxy_for

V1 = "client.authentication.k8s.io/v1"


def kubeconfig(path, name, current=None, **user):
    path.parent.mkdir(exist_ok=True)
    document = {
        "current-context": current,
        "clusters": [{"name": name, "cluster": {"server": f"https://{path.stem}.example"}}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }
    path.write_text(yaml.safe_dump(document))
    return path


@pytest.fixture
def files(tmp_path, monkeypatch):
    paths = [
        tmp_path / "absent",
        kubeconfig(tmp_path / "one", "dev", token="first"),
        kubeconfig(tmp_path / "sub/two", "prod", "prod", tokenFile="secrets/token"),
        kubeconfig(tmp_path / "three", "dev", "dev", token="shadowed"),
    ]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, paths)))
    return paths


def test_files_are_merged_and_the_first_to_say_a_thing_wins(files, tmp_path):
    cluster, user = resolve(ConnectionFlags())
    assert cluster.server == "https://two.example"
    assert user.token_file == str(tmp_path / "sub/secrets/token")
    assert resolve(ConnectionFlags(context="dev")) == (
        Cluster("https://one.example"),
        User("first"),
    )
    assert resolve(ConnectionFlags(files[3]))[1].token == "shadowed"


def test_flags_win_over_the_files(files):
    cluster, user = resolve(ConnectionFlags(cluster_name="dev", user=User("given", as_user="ops")))
    assert (cluster.server, user) == ("https://one.example", User("given", as_user="ops"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spell", [yaml.safe_dump, lambda value: json.dumps(value, indent="\t")])
def test_a_kubeconfig_opens_however_it_was_saved(files, encoding, spell):
    clean = resolve(ConnectionFlags(files[3]))
    text = spell(yaml.safe_load(files[3].read_text()))
    files[3].write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert resolve(ConnectionFlags(files[3])) == clean


def test_a_mistake_is_named_and_no_secret_is_quoted(files):
    with pytest.raises(AccessError, match="no context prd; did you mean prod"):
        resolve(ConnectionFlags(context="prd"))
    with pytest.raises(AccessError, match="use-context NAME`, with one of: dev"):
        resolve(ConnectionFlags(files[1]))
    files[1].write_text('users: [{user: {token: "hunter2}}]')
    with pytest.raises(AccessError, match="line 1") as raised:
        resolve(ConnectionFlags())
    assert "hunter2" not in str(raised.value)


def plugin(tmp_path, status, **fields):
    """Return credentials from a plugin whose token is the number of its run."""
    script = f"""
import json, os, pathlib
runs = pathlib.Path({str(tmp_path / "runs")!r})
with runs.open("a") as file:
    print(os.environ["KUBERNETES_EXEC_INFO"], file=file)
status = {{"token": str(runs.read_text().count("\\n"))}} | {status!r}
print(json.dumps({{"apiVersion": {V1!r}, "kind": "ExecCredential", "status": status}}))
"""
    run = Exec(**{"command": sys.executable, "api_version": V1, "args": ("-c", script), **fields})
    return Credentials(Cluster("https://a.example"), User(exec=run), unattended=True)


async def test_a_plugin_runs_again_only_when_its_token_is_rejected_or_has_expired(tmp_path):
    lasting = plugin(tmp_path, {}, provide_cluster_info=True)
    first = await lasting.get()
    assert (first.authorization, await lasting.get()) == ("Bearer 1", first)
    assert (await lasting.get(rejected=first)).authorization == "Bearer 2"
    info = json.loads((tmp_path / "runs").read_text().splitlines()[0])["spec"]
    assert (info["interactive"], info["cluster"]["server"]) == (False, "https://a.example")

    brief = plugin(tmp_path, {"expirationTimestamp": "2020-01-01T00:00:00Z"})
    assert [(await brief.get()).authorization for _ in range(2)] == ["Bearer 3", "Bearer 4"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "no-such-plugin", "install_hint": "Run the installer."}, "Run the installer"),
        ({"args": ("-c", "exit(3)")}, "exit code 3; sign in again"),
        ({"args": ("-c", "print('hello')")}, "credential plugin"),
        ({"interactive_mode": "Always"}, "needs a terminal"),
        ({"api_version": f"{V1}alpha1"}, "make it"),
    ],
)
async def test_a_plugin_that_does_not_work_says_what_to_do(tmp_path, fields, words):
    with pytest.raises(AccessError, match=words):
        await plugin(tmp_path, {}, **fields).get()


@pytest.mark.parametrize(
    ("host", "proxied"),
    [("a.example", True), ("127.0.0.1", False), ("10.1.2.3", False), ("k.corp.example", False)],
)
def test_the_proxy_is_chosen_as_go_chooses_it(monkeypatch, host, proxied):
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "proxy.example:3128")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "10.0.0.0/8, .corp.example")
    assert proxy_for(f"https://{host}:6443") == ("http://proxy.example:3128" if proxied else None)
