"""A real kube-apiserver and etcd on loopback. The cluster has no nodes, so it starts no containers."""

import asyncio
import json
import secrets

import trustme

from tests.deploy.chart import helm
from tests.deploy.programs import program
from tests.fleet.api_server import pod
from tests.replicas.processes import eventually, running
from tests.support.redis import free_port


class Cluster:
    def __init__(self, folder):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex(16)
        self.url, self.etcd = f"https://127.0.0.1:{self.port}", f"http://127.0.0.1:{free_port()}"
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.crt")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "kubeconfig").touch(0o600)
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")

    def store(self):
        flags = f"""--data-dir {self.folder}/etcd --listen-client-urls {self.etcd} --unsafe-no-fsync
            --advertise-client-urls {self.etcd} --listen-peer-urls http://127.0.0.1:{free_port()}"""
        return running(program("etcd"), *flags.split())

    def api_server(self):
        folder = self.folder
        flags = f"""--etcd-servers {self.etcd} --bind-address 127.0.0.1 --secure-port {self.port}
            --advertise-address 127.0.0.1 --endpoint-reconciler-type none
            --service-cluster-ip-range 10.0.0.0/24 --authorization-mode RBAC
            --tls-cert-file {folder}/server.crt --tls-private-key-file {folder}/server.key
            --service-account-key-file {folder}/server.key --service-account-issuer {self.url}
            --service-account-signing-key-file {folder}/server.key --token-auth-file {folder}/tokens.csv
            --disable-admission-plugins ServiceAccount"""
        return running(program("kube-apiserver"), *flags.split())

    async def kubectl(self, *words, given=None, check=True):
        flags = f"""--kubeconfig /dev/null --server {self.url} --token {self.token}
            --certificate-authority {self.folder}/ca.crt --cache-dir {self.folder}/cache"""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(program("kubectl"), *flags.split(), *words, **pipes)
        output, errors = await process.communicate(json.dumps(given).encode() if given else b"")
        assert not (check and process.returncode), errors
        return output.decode()

    async def helm(self, *words, **values):
        flags = f"""--kubeconfig {self.folder}/kubeconfig --kube-apiserver {self.url}
            --kube-token {self.token} --kube-ca-file {self.folder}/ca.crt"""
        return await asyncio.to_thread(helm, *words, *flags.split(), values=values)

    async def get(self, *words):
        return json.loads(await self.kubectl("get", *words, "--output=json"))

    async def define(self, resource):
        """Make the server accept a kind of custom resource, whatever its fields."""
        group, version = resource["apiVersion"].split("/")
        names = {"kind": resource["kind"], "plural": resource["kind"].lower() + "s"}
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        name, notes = f"{names['plural']}.{group}", {"api-approved.kubernetes.io": "unapproved"}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name, "annotations": notes},
            "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
        }
        await self.kubectl("apply", "-f", "-", given=definition)
        await self.kubectl("wait", "--for=condition=Established", f"crd/{name}")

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
