//! The two images that every node imports.

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::Result;
use lab::tool;

use crate::{manual, oci::Image, vm::iptables_files};

const PROGRAMS: &str = "cat ipset iptables iptables-restore iptables-save kube-proxy nft";

/// Leaves `sluice.tar` and `workloads.tar` in `folder`. This program is the latter's entry point.
/// A guest takes a second for each megabyte, so it gets no CoreDNS.
pub fn write(folder: &Path, has_guest: bool) -> Result<()> {
    let sluice = manual::released("sluice-VERSION-ARCH.oci.tar")?;
    symlink(sluice, folder.join("sluice.tar"))?;

    let root = folder.join("workloads");
    let bin = root.join("usr/local/bin");
    fs::create_dir_all(&bin)?;
    let mut programs = vec![("workload", env::current_exe()?)];
    for name in PROGRAMS.split(' ').chain((!has_guest).then_some("coredns")) {
        programs.push((name, tool(name)?));
    }
    // This extension needs a library that no program does.
    let mut ldd = Command::new("ldd");
    ldd.arg(Path::new(iptables_files()?[0]).join("libxt_statistic.so"));
    for (name, program) in programs {
        fs::copy(&program, bin.join(name))?;
        ldd.arg(program);
    }
    // It fails for a static program, and names the others' libraries all the same.
    let listing = String::from_utf8(ldd.output()?.stdout)?;
    let mut files: Vec<_> = listing
        .split_whitespace()
        .chain(iptables_files()?)
        .collect();
    files.retain(|word| word.starts_with('/') && !word.ends_with(':'));
    files.sort_unstable();
    files.dedup();
    let mut copy = Command::new("cp");
    copy.args(["--recursive", "--dereference", "--parents"]);
    lab::output_of(copy.args(files).arg(&root), "")?;
    let image = Image {
        repository: "localhost/workloads",
        tag: "lab",
        architecture: manual::architecture(),
        entrypoint: &["workload", "in-pod"],
        root: &root,
    };
    image.write(&folder.join("workloads.tar"))?;
    Ok(fs::remove_dir_all(root)?)
}
