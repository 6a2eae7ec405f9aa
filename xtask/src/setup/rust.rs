//! What building for BPF needs beyond a stable toolchain.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{announce, conda};
use crate::{
    process::{Run, cargo, command, is_installed},
    toolchain,
};

const BPF_LINKER: &str = "bpf-linker@0.13.0";

/// Makes sure that `cargo SUBCOMMAND` works.
pub fn ensure_component(component: &str, subcommand: &str) -> Result<()> {
    if cargo(subcommand).arg("--version").succeeds() {
        return Ok(());
    }
    add_component(component)
}

pub fn ensure_source() -> Result<()> {
    if toolchain::rust_src().is_ok() {
        return Ok(());
    }
    add_component("rust-src").or_else(|rustup_error| {
        let package = format!("rust-src={}", rustc_field("release")?);
        conda::create(&toolchain::spare_rust_src_prefix()?, &[package])
            .with_context(|| format!("installing rust-src: {rustup_error:#}; then conda-forge"))
    })
}

/// Builds the linker on rustc's own LLVM, which is sure to read rustc's bitcode.
pub fn ensure_bpf_linker() -> Result<()> {
    if is_installed("bpf-linker") {
        return Ok(());
    }
    announce(&format!("{BPF_LINKER} with cargo"));
    let libraries = Path::new(&toolchain::ask_rustc(&["--print", "sysroot"])?).join("lib");
    let version = rustc_field("LLVM version")?;
    let major = version.split('.').next().unwrap_or_default();

    // Its build script expects an installation of LLVM, with the library's plain name.
    let prefix = tempfile::tempdir()?;
    fs::create_dir(prefix.path().join("lib"))?;
    symlink(find_llvm(&libraries)?, prefix.path().join("lib/libLLVM.so"))?;
    cargo("install --locked --no-default-features")
        .args([BPF_LINKER, &format!("--features=llvm-{major}")])
        .env("LLVM_PREFIX", prefix.path())
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("-Clink-arg=-Wl,-rpath,{}", libraries.display()),
        )
        // LLVM does the work, so an optimised linker would only take longer to build.
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env_remove("CARGO_TARGET_DIR")
        .run()
}

/// Whether there is a prebuilt standard library for `target`, once rustup has been asked for it.
pub fn try_target(target: &str) -> Result<bool> {
    let libraries = toolchain::ask_rustc(&["--print=target-libdir", "--target", target])?;
    if Path::new(&libraries).is_dir() {
        return Ok(true);
    }
    announce(&format!("{target} with rustup"));
    Ok(command("rustup").args(["target", "add", target]).succeeds())
}

fn add_component(component: &str) -> Result<()> {
    announce(&format!("{component} with rustup"));
    command("rustup")
        .args(["component", "add", component])
        .run()
}

fn find_llvm(libraries: &Path) -> Result<PathBuf> {
    fs::read_dir(libraries)?
        .flatten()
        .find(|entry| {
            entry
                .file_name()
                .to_string_lossy()
                .starts_with("libLLVM.so.")
        })
        .map(|entry| entry.path())
        .context("this Rust toolchain has no LLVM library of its own: install bpf-linker by hand")
}

fn rustc_field(name: &str) -> Result<String> {
    let description = toolchain::ask_rustc(&["--version", "--verbose"])?;
    let value = description
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    value
        .map(str::to_owned)
        .with_context(|| format!("rustc does not tell its {name}"))
}
