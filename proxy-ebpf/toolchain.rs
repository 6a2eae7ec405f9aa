//! How cargo is run for the BPF target. Build scripts and `xtask` include this file.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str = "bpfel-unknown-none";
const RUSTFLAGS: [&str; 3] = [
    "-Ctarget-cpu=v3",
    "-Clink-arg=--btf",
    // Otherwise every small `memset` and `memmove` is a call to a loop over bytes.
    "-Clink-arg=--disable-expand-memcpy-in-order",
];

/// Where `cargo xtask` keeps the tools that it installs.
pub fn tools_dir() -> PathBuf {
    let home_cache = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(home_cache, PathBuf::from)
        .join("sluice")
}

/// The output of `rustc ARGS`, trimmed.
pub fn ask_rustc(args: &[&str]) -> io::Result<String> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = Command::new(rustc).args(args).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The prefix that gets this compiler's `rust-src` when rustup cannot add it to the sysroot.
pub fn spare_rust_src_prefix() -> io::Result<PathBuf> {
    let version = ask_rustc(&["--version"])?;
    let number = version.split(' ').nth(1).unwrap_or_default();
    Ok(tools_dir().join(format!("rust-src-{number}")))
}

/// The standard library's source, from which `core` is built for BPF.
pub fn rust_src() -> io::Result<PathBuf> {
    let sysroot = PathBuf::from(ask_rustc(&["--print", "sysroot"])?);
    [sysroot, spare_rust_src_prefix()?]
        .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
        .into_iter()
        .find(|library| library.join("core").is_dir())
        .ok_or_else(|| missing("rust-src"))
}

/// After `cargo install --git`, the only checkout is cargo's own, so the command names it.
fn missing(tool: &str) -> io::Error {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("xtask");
    io::Error::other(format!(
        "{tool} is missing; this installs it: cargo run --manifest-path '{}/Cargo.toml' -- setup",
        xtask.display()
    ))
}

/// `cargo SUBCOMMAND` for the `proxy-ebpf` package on the BPF target.
pub fn cargo(subcommand: &str, target_dir: &Path) -> io::Result<Command> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .args([subcommand, "--package=proxy-ebpf", "--features=bpf"])
        .args(["--profile=bpf", "--target", TARGET, "-Zbuild-std=core"])
        .arg("--target-dir")
        .arg(target_dir)
        // No stable compiler ships `core` for BPF, and building it is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        // The verifier is touchy, so everybody must get the same instructions.
        .env("CARGO_INCREMENTAL", "0")
        // Under `cargo clippy`, a build script inherits clippy as its compiler.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let source = rust_src()?;
    if source.starts_with(spare_rust_src_prefix()?) {
        // Cargo has no other way to take the source from outside the sysroot.
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    Ok(cargo)
}

/// For build scripts: builds one BPF binary and leaves it at `$OUT_DIR/BIN.o`.
pub fn embed(bin: &str) -> io::Result<()> {
    for input in ["../proxy-ebpf", "../proxy-common"] {
        println!("cargo::rerun-if-changed={input}");
    }
    if Command::new("bpf-linker")
        .arg("--version")
        .output()
        .is_err()
    {
        return Err(missing("bpf-linker"));
    }
    let out_dir = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("OUT_DIR is not set"))?;
    let out_dir = Path::new(&out_dir);
    // `TARGET_DIR/PROFILE/build/PACKAGE/out`: one folder beside the profiles serves them all.
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(out_dir).join("ebpf");
    let status = cargo("build", &target_dir)?.args(["--bin", bin]).status()?;
    if !status.success() {
        return Err(io::Error::other(format!(
            "building {bin} for BPF: {status}"
        )));
    }
    let object = target_dir.join(TARGET).join("bpf").join(bin);
    fs::copy(object, out_dir.join(format!("{bin}.o"))).map(drop)
}
