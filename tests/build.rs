//! Builds the lab's BPF probes, and tells the lab where `cargo xtask` leaves things.

#[path = "../proxy-ebpf/toolchain.rs"]
mod toolchain;

fn main() -> std::io::Result<()> {
    let tools = toolchain::tools_dir().join("bin");
    println!("cargo::rustc-env=LAB_TOOLS={}", tools.display());
    println!("cargo::rerun-if-env-changed=HOME");
    println!("cargo::rerun-if-env-changed=XDG_CACHE_HOME");
    toolchain::embed("lab-probes")
}
