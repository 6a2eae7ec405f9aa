//! The lab's own copies of etcd and Kubernetes. No system service comes with them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::Result;

use super::{announce, conda, download};
use crate::{
    arch::Arch,
    process::{Run, command, tools_bin},
    toolchain,
};

const KUBERNETES: &str = "1.34.3";
const ETCD_RELEASE: &str = "3.6.5";
const KUBERNETES_PROGRAMS: [&str; 6] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

pub fn ensure() -> Result<()> {
    let prefix = toolchain::tools_dir().join(format!("kubernetes-{KUBERNETES}"));
    let programs = KUBERNETES_PROGRAMS.into_iter().chain(["etcd"]);
    let installed = |program| prefix.join("bin").join(program);
    if !programs.clone().all(|program| installed(program).exists()) {
        install(&prefix)?;
    }
    fs::create_dir_all(tools_bin())?;
    for program in programs {
        let link = tools_bin().join(program);
        if link.read_link().ok() != Some(installed(program)) {
            // There is one to remove only if it leads to another version.
            let _ = fs::remove_file(&link);
            symlink(installed(program), link)?;
        }
    }
    Ok(())
}

fn install(prefix: &Path) -> Result<()> {
    if prefix.exists() {
        fs::remove_dir_all(prefix)?;
    }
    if conda::client().is_some() {
        let parts =
            ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
        match conda::create(prefix, &[&parts[..], &["etcd".to_owned()]].concat()) {
            Ok(()) => return Ok(()),
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
    download_releases(&prefix.join("bin"))
}

fn download_releases(bin: &Path) -> Result<()> {
    let arch = Arch::native()?.name();
    fs::create_dir_all(bin)?;
    for program in KUBERNETES_PROGRAMS {
        announce(&format!("{program} {KUBERNETES} into {}", bin.display()));
        let url = format!("https://dl.k8s.io/release/v{KUBERNETES}/bin/linux/{arch}/{program}");
        download::verified(&url, &format!("{url}.sha256"), &bin.join(program))?;
        fs::set_permissions(bin.join(program), Permissions::from_mode(0o755))?;
    }

    announce(&format!("etcd {ETCD_RELEASE} into {}", bin.display()));
    let release = format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD_RELEASE}");
    let name = format!("etcd-v{ETCD_RELEASE}-linux-{arch}");
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("etcd.tar.gz");
    download::verified(
        &format!("{release}/{name}.tar.gz"),
        &format!("{release}/SHA256SUMS"),
        &archive,
    )?;
    command("tar")
        .args([
            "--extract",
            "--gzip",
            "--no-same-owner",
            "--strip-components=1",
            "--file",
        ])
        .arg(archive)
        .arg(format!("{name}/etcd"))
        .current_dir(bin)
        .run()
}
