//! Single programs that Debian lacks: from conda-forge, or else from their makers' releases.

use std::{fs, path::Path};

use anyhow::Result;

use super::{announce, conda, download};
use crate::{
    arch::Arch,
    process::{Run, command, is_installed, tools_bin},
};

/// In the three texts of a release, `{version}`, `{arch}` and `{cpu}` are filled in.
pub struct Program {
    name: &'static str,
    version: &'static str,
    conda_package: &'static str,
    archive: &'static str,
    /// `{archive}` is filled in too.
    checksums: &'static str,
    path_in_archive: &'static str,
}

pub const ACTIONLINT: Program = Program {
    name: "actionlint",
    version: "1.7.12",
    conda_package: "actionlint",
    archive: "https://github.com/rhysd/actionlint/releases/download/v{version}/actionlint_{version}_linux_{arch}.tar.gz",
    checksums: "https://github.com/rhysd/actionlint/releases/download/v{version}/actionlint_{version}_checksums.txt",
    path_in_archive: "actionlint",
};

pub const CARGO_DENY: Program = Program {
    name: "cargo-deny",
    version: "0.19.0",
    conda_package: "cargo-deny",
    archive: "https://github.com/EmbarkStudios/cargo-deny/releases/download/{version}/cargo-deny-{version}-{cpu}-unknown-linux-musl.tar.gz",
    checksums: "{archive}.sha256",
    path_in_archive: "cargo-deny-{version}-{cpu}-unknown-linux-musl/cargo-deny",
};

pub const COREDNS: Program = Program {
    name: "coredns",
    version: "1.8.4",
    conda_package: "coredns",
    archive: "https://github.com/coredns/coredns/releases/download/v{version}/coredns_{version}_linux_{arch}.tgz",
    checksums: "{archive}.sha256",
    path_in_archive: "coredns",
};

pub const HELM: Program = Program {
    name: "helm",
    version: "4.2.0",
    conda_package: "kubernetes-helm",
    archive: "https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz",
    checksums: "{archive}.sha256sum",
    path_in_archive: "linux-{arch}/helm",
};

pub const PROMTOOL: Program = Program {
    name: "promtool",
    version: "3.5.0",
    conda_package: "prometheus",
    archive: "https://github.com/prometheus/prometheus/releases/download/v{version}/prometheus-{version}.linux-{arch}.tar.gz",
    checksums: "https://github.com/prometheus/prometheus/releases/download/v{version}/sha256sums.txt",
    path_in_archive: "prometheus-{version}.linux-{arch}/promtool",
};

pub fn ensure(programs: &[Program]) -> Result<()> {
    let missing: Vec<_> = programs
        .iter()
        .filter(|program| !is_installed(program.name))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    fs::create_dir_all(tools_bin())?;
    let folder = tempfile::tempdir()?;
    if conda::client().is_some() {
        let prefix = folder.path().join("conda");
        let packages: Vec<_> = missing
            .iter()
            .map(|program| format!("{}={}", program.conda_package, program.version))
            .collect();
        match conda::create(&prefix, &packages) {
            Ok(()) => {
                let keep = |program: &&Program| keep(&prefix.join("bin").join(program.name));
                return missing.iter().try_for_each(keep);
            }
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
    missing
        .iter()
        .try_for_each(|program| program.download(folder.path()))
}

impl Program {
    fn download(&self, folder: &Path) -> Result<()> {
        announce(&format!("{} into {}", self.name, tools_bin().display()));
        let arch = Arch::native()?;
        let fill = |text: &str| {
            text.replace("{archive}", self.archive)
                .replace("{version}", self.version)
                .replace("{arch}", arch.name())
                .replace("{cpu}", arch.cpu())
        };
        let archive = folder.join("release.tar.gz");
        download::verified(&fill(self.archive), &fill(self.checksums), &archive)?;
        let path = fill(self.path_in_archive);
        command("tar")
            .args(["--extract", "--gzip", "--file"])
            .arg(archive)
            .arg(&path)
            .current_dir(folder)
            .run()?;
        keep(&folder.join(path))
    }
}

/// Copies a program to our tools. Half a copy must not pass for it.
pub fn keep(program: &Path) -> Result<()> {
    let path = tools_bin().join(program.file_name().unwrap_or_default());
    let draft = path.with_extension("part");
    fs::copy(program, &draft)?;
    Ok(fs::rename(draft, path)?)
}
