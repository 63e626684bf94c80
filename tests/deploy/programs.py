"""Helm and Kubernetes' own programs: those on the PATH, or else conda-forge's builds."""

import shutil

from tests.real_engines.install import cached, run

PACKAGES = {
    "helm": "kubernetes-helm=4.2.0",
    "kubectl": "kubernetes-client=1.34.3",
    "kube-apiserver": "kubernetes-server=1.34.3",
    "etcd": "etcd=3.4.16",
}


def program(name):
    if found := shutil.which(name):
        return found
    if not shutil.which("micromamba"):
        raise RuntimeError(f"Put {name} on the PATH, or micromamba, which can install it from conda-forge.")
    package = PACKAGES[name]
    folder = cached(
        package.replace("=", "-"),
        lambda folder: run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package),
    )
    return str(folder / "bin" / name)
