//! Builds the BPF object that the binary embeds.

#[path = "build/btf.rs"]
mod btf;
#[path = "build/dwarf.rs"]
mod dwarf;
#[path = "../proxy-ebpf/toolchain.rs"]
mod toolchain;

use std::{env, fs, io, path::Path};

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error}");
    }
}

fn build() -> io::Result<()> {
    toolchain::embed("datapath")?;
    let path = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("datapath.o");
    let mut object = dwarf::strip(&fs::read(&path)?)
        .ok_or_else(|| io::Error::other("the BPF object is no ELF file"))?;
    btf::unwrap_newtypes(&mut object)
        .ok_or_else(|| io::Error::other("the BPF object's BTF cannot be read"))?;
    fs::write(path, object)
}
