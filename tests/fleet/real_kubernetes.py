"""Discovery and the manifests against a real kube-apiserver. `make test-kubernetes` runs it."""

import asyncio
import json
import secrets
from pathlib import Path

import trustme

from pdproxy.fleet import kubernetes
from tests.fleet.api_server import pod
from tests.replicas.processes import eventually, running
from tests.support.redis import free_port
from tests.support.rig import until

MANIFESTS = Path(__file__).parents[2] / "config/kubernetes"


class Cluster:
    def __init__(self, folder):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex(16)
        self.url, self.etcd = f"https://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.crt")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")

    def store(self):
        flags = f"""--data-dir {self.folder}/etcd --listen-client-urls {self.etcd} --unsafe-no-fsync
            --advertise-client-urls {self.etcd} --listen-peer-urls http://127.0.0.1:{free_port()}"""
        return running("etcd", *flags.split())

    def api_server(self):
        folder = self.folder
        flags = f"""--etcd-servers {self.etcd} --bind-address 127.0.0.1 --secure-port {self.port}
            --advertise-address 127.0.0.1 --endpoint-reconciler-type none
            --service-cluster-ip-range 10.0.0.0/24 --authorization-mode RBAC
            --tls-cert-file {folder}/server.crt --tls-private-key-file {folder}/server.key
            --service-account-key-file {folder}/server.key --service-account-issuer {self.url}
            --service-account-signing-key-file {folder}/server.key --token-auth-file {folder}/tokens.csv
            --disable-admission-plugins ServiceAccount"""
        return running("kube-apiserver", *flags.split())

    async def kubectl(self, *words, given=None, check=True):
        flags = f"""--kubeconfig /dev/null --server {self.url} --token {self.token}
            --certificate-authority {self.folder}/ca.crt --cache-dir {self.folder}/cache"""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec("kubectl", *flags.split(), *words, **pipes)
        output, errors = await process.communicate(json.dumps(given).encode() if given else b"")
        assert not (check and process.returncode), errors
        return output.decode()

    async def ready(self):
        await eventually(lambda: self.kubectl("get", "--raw", "/readyz", check=False), "ok", 180)

    async def issue_token(self):
        (self.folder / "token").write_text(await self.kubectl("create", "token", "pdproxy"))

    async def run_pod(self, name, engine, **options):
        wanted = pod(name, engine, **options)
        spec = {"containers": [{"name": "engine", "image": "none"}]}
        await self.kubectl(
            "apply", "-f", "-", given={"apiVersion": "v1", "kind": "Pod", "spec": spec} | wanted
        )
        status = json.dumps({"status": wanted["status"]})
        await self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", status)


async def test_pods_are_followed_with_the_manifests_own_account(site, tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    monkeypatch.setattr(kubernetes, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    prefill, decode = await site.pair()
    late, later = await site.engine("decode"), await site.engine("decode")
    await site.enter_async_context(cluster.store())
    async with cluster.api_server():
        await cluster.ready()
        await cluster.kubectl("apply", "--validate=strict", "-f", MANIFESTS)
        await cluster.issue_token()
        await cluster.run_pod("prefill", prefill)
        await cluster.run_pod("decode", decode)
        await cluster.run_pod("late", late, ready=False)
        replica = await site.replica(
            prefill_selector="role=prefill", decode_selector="role in (decode,other)"
        )
        assert (await replica.chat()).decode == decode.url

        await cluster.run_pod("late", late)
        await replica.using(prefill, decode, late)
        await cluster.kubectl("label", "pod", "decode", "role=none", "--overwrite")
        await replica.using(prefill, late)

    await until(lambda: replica.app.state()["pools"][0]["discovery_problem"])
    assert (await replica.chat()).decode == late.url
    async with cluster.api_server():
        await cluster.ready()
        await cluster.kubectl("delete", "serviceaccount", "pdproxy")  # Which revokes its token.
        await cluster.kubectl("create", "serviceaccount", "pdproxy")
        await cluster.issue_token()
        await cluster.run_pod("later", later)
        await cluster.kubectl("delete", "pod", "late")
        await until(lambda: replica.usable == {prefill.url, later.url}, 60)
        assert (await replica.chat()).decode == later.url
