//! Builds the BPF object that the binary embeds.

#[path = "../proxy-ebpf/toolchain.rs"]
mod toolchain;

fn main() {
    if let Err(error) = toolchain::embed("datapath") {
        println!("cargo::error={error}");
    }
}
