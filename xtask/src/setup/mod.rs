//! Installs what a command lacks, and nothing that it has.

mod conda;
mod debian;
mod download;
mod kernel;
mod kubernetes;
mod packages;
mod promtool;
mod rust;
mod vm;

use anyhow::Result;

use self::packages::Tool;

pub fn for_building() -> Result<()> {
    // The TLS library has parts in C.
    packages::ensure(&[Tool::new("cc", "gcc")])?;
    rust::ensure_source()?;
    rust::ensure_bpf_linker()
}

pub fn for_linting() -> Result<()> {
    for_building()?;
    rust::ensure_component("rustfmt", "fmt")?;
    rust::ensure_component("clippy", "clippy")?;
    packages::ensure(&[Tool::new("shellcheck", "shellcheck").rpm("ShellCheck")])
}

pub fn for_the_lab() -> Result<()> {
    kernel::ensure_root()?;
    packages::ensure(&[
        Tool::new("unshare", "util-linux"),
        Tool::new("setpriv", "util-linux"),
        Tool::new("ip", "iproute2").rpm("iproute"),
        Tool::new("ethtool", "ethtool"),
        Tool::new("iptables-restore", "iptables"),
        Tool::new("nft", "nftables"),
        Tool::new("conntrack", "conntrack")
            .rpm("conntrack-tools")
            .arch("conntrack-tools"),
        Tool::new("bpftool", "bpftool").arch("bpf"),
    ])?;
    kernel::ensure_features()?;
    promtool::ensure()?;
    kubernetes::ensure()
}

/// For loading the programs on the oldest kernel.
pub fn for_the_oldest_kernel() -> Result<()> {
    vm::ensure_qemu()?;
    vm::OLDEST.ensure()
}

/// For running the lab on every kernel.
pub fn for_all_kernels() -> Result<()> {
    packages::ensure(&[Tool::new("depmod", "kmod")])?;
    vm::ensure_qemu()?;
    for kernel in [vm::OLDEST, vm::WITH_TCX] {
        kernel.ensure()?;
        kernel.index_modules()?;
    }
    Ok(())
}

fn announce(what: &str) {
    eprintln!("  Installing {what}");
}
