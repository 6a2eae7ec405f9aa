//! Installs what a command lacks, and nothing that it has.

mod conda;
mod debian;
mod download;
mod firewalls;
mod kernel;
mod kubernetes;
mod nginx;
mod packages;
mod programs;
mod promtool;
mod rust;
mod vm;

use anyhow::Result;

pub use self::kernel::ensure_root;
use self::packages::Tool;
use crate::{arch::Arch, toolchain::tools_dir};

/// The TLS library has parts in C.
const BUILDING: &[Tool] = &[
    Tool::new("cc", "gcc"),
    Tool::static_libc("cc", "libc6-dev")
        .rpm("glibc-static")
        .arch("glibc"),
];
const LAB: &[Tool] = &[
    Tool::new("unshare", "util-linux"),
    Tool::new("setpriv", "util-linux"),
    Tool::new("ip", "iproute2").rpm("iproute"),
    Tool::new("tc", "iproute2").rpm("iproute-tc"),
    Tool::new("ethtool", "ethtool"),
    Tool::new("iptables-restore", "iptables").rpm("iptables-nft"),
    Tool::new("ipset", "ipset"),
    Tool::new("nft", "nftables"),
    Tool::new("conntrack", "conntrack")
        .rpm("conntrack-tools")
        .arch("conntrack-tools"),
    Tool::new("bpftool", "bpftool").arch("bpf"),
    Tool::new("strace", "strace"),
    Tool::new("sysctl", "procps")
        .rpm("procps-ng")
        .arch("procps-ng"),
];
/// The agent's unit tests check its iptables rules with the real programs, and git has the release.
const TESTS: &[Tool] = &[
    Tool::new("git", "git"),
    Tool::new("iptables-nft-restore", "iptables").rpm("iptables-nft"),
    Tool::new("iptables-legacy-restore", "iptables").rpm("iptables-legacy"),
    download::CURL,
];
const LONG_TESTS: &[Tool] = &[
    Tool::new("depmod", "kmod"),
    Tool::new("wg", "wireguard-tools"),
];
/// Debian 12's QEMU would not run on another system's libraries.
const TESTS_ELSEWHERE: &[Tool] = &[
    debian::DEBOOTSTRAP,
    Tool::new("qemu-system-x86_64", "qemu-system-x86").rpm("qemu-system-x86-core"),
];

pub fn for_building() -> Result<()> {
    packages::ensure(BUILDING)?;
    rust::ensure_source()?;
    rust::ensure_bpf_linker()
}

pub fn for_linting() -> Result<()> {
    for_building()?;
    rust::ensure_component("rustfmt", "fmt")?;
    rust::ensure_component("clippy", "clippy")?;
    packages::ensure(&[Tool::new("shellcheck", "shellcheck").rpm("ShellCheck")])?;
    programs::ensure(&[programs::ACTIONLINT, programs::CARGO_DENY, programs::HELM])
}

/// All that the tests take from the distribution, so that one message names whatever is missing.
pub fn packages_for_testing(everything: bool) -> Result<()> {
    let mut tools = [BUILDING, LAB, TESTS].concat();
    if everything {
        tools.extend(LONG_TESTS);
    }
    if !debian::is_this_system() {
        tools.extend(TESTS_ELSEWHERE);
    }
    packages::ensure(&tools)
}

pub fn for_the_lab() -> Result<()> {
    ensure_root()?;
    packages::ensure(LAB)?;
    kernel::ensure_features()?;
    promtool::ensure()?;
    kubernetes::ensure()
}

/// The real servers of the datapath's benchmark.
pub fn for_benchmarking() -> Result<()> {
    ensure_root()?;
    programs::ensure(&[programs::COREDNS])?;
    nginx::ensure()
}

/// What else the everyday tests need, or with `everything`, what all tests do.
pub fn for_testing(everything: bool) -> Result<()> {
    for_the_lab()?;
    programs::ensure(&[programs::HELM, programs::COREDNS])?;
    let runtime = tools_dir().join("containerd");
    if !runtime.exists() {
        let packages = ["containerd", "runc", "containernetworking-plugins"];
        debian::unpack(&packages, &runtime)?;
    }
    firewalls::ensure()?;
    vm::ensure_qemu()?;
    vm::OLDEST.ensure()?;
    if everything {
        vm::WITH_TCX.ensure()?;
        vm::OLDEST.index_modules()?;
        vm::WITH_TCX.index_modules()?;
    }
    Ok(())
}

/// Says whether the standard library comes prebuilt for `arch`.
pub fn for_cross_compiling(arch: Arch) -> Result<bool> {
    let (gcc, libc) = match arch {
        Arch::Amd64 => ("gcc-x86-64-linux-gnu", "libc6-dev-amd64-cross"),
        Arch::Arm64 => ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"),
    };
    packages::ensure(&[
        Tool::new(arch.gcc(), gcc),
        Tool::static_libc(arch.gcc(), libc),
    ])?;
    rust::try_target(&arch.rust_target())
}

fn announce(what: &str) {
    eprintln!("  Installing {what}");
}
