//! Debian 12's packages, unpacked into a folder of ours. Installing them would start system
//! services, add kernels to the boot menu or remove other packages.
//!
//! On any other system, `debootstrap` first makes a small Debian 12 in a folder, and apt runs there.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Once,
};

use anyhow::{Context, Result};

use super::{
    announce, ensure_root,
    packages::{self, Tool},
};
use crate::{
    process::{Run, command, is_installed},
    toolchain::tools_dir,
};

const SUITE: &str = "bookworm";
/// Replaces the mirror that `debootstrap` would choose.
const MIRROR: &str = "SLUICE_DEBIAN_MIRROR";
/// firewalld and ufw run in that folder, and call these.
const INCLUDED: &str = "--include=iptables,nftables,procps";

pub const DEBOOTSTRAP: Tool = Tool::new("debootstrap", "debootstrap");

pub fn is_this_system() -> bool {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let has = |line: &str| release.lines().any(|it| it == line);
    has("ID=debian") && has(&format!("VERSION_CODENAME={SUITE}")) && is_installed("apt-get")
}

/// Unpacks `packages` into `root`, which appears only when it is whole.
pub fn unpack(packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
    /// Its arguments are a folder, and the packages.
    const SCRIPT: &str = r#"
        cd "$0"
        apt-get download --quiet=2 --option=APT::Sandbox::User=root "$@"
        for deb in *.deb; do dpkg-deb --extract "$deb" root; done"#;
    let system = System::open()?;
    let names: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
    announce(&format!("{} into {}", names.join(", "), root.display()));
    let parent = root.parent().context("no folder to unpack in")?;
    fs::create_dir_all(parent)?;
    let work = tempfile::tempdir_in(system.0.as_deref().unwrap_or(parent))?;
    let folder = match &system.0 {
        Some(tree) => work.path().strip_prefix(tree)?,
        None => work.path(),
    };
    let mut script = system.command("sh");
    script.args(["-ec", SCRIPT]).arg(folder).args(names).run()?;
    Ok(fs::rename(work.path().join("root"), root)?)
}

/// Where Debian 12 has its root.
pub fn root() -> Result<PathBuf> {
    Ok(System::open()?.0.unwrap_or_else(|| "/".into()))
}

/// `package`, and whatever it needs that is not under [`root`].
pub fn with_missing_dependencies(package: &str) -> Result<Vec<String>> {
    let plan = (System::open()?.command("apt-get"))
        .args(["install", "--simulate", "--no-install-recommends", package])
        .read()?;
    Ok(words_after("Inst", &plan).map(str::to_owned).collect())
}

/// The package that a metapackage stands for.
pub fn behind(metapackage: &str) -> Result<String> {
    let relations = (System::open()?.command("apt-cache"))
        .args(["depends", metapackage])
        .read()?;
    let package = words_after("Depends:", &relations).next();
    package
        .map(str::to_owned)
        .with_context(|| format!("{metapackage} depends on nothing"))
}

/// A Debian 12 with fresh lists of packages: the one in a folder, or else this machine.
struct System(Option<PathBuf>);

impl System {
    fn open() -> Result<Self> {
        static REFRESHED: Once = Once::new();
        if is_this_system() {
            packages::refresh();
            return Ok(Self(None));
        }
        ensure_root()?;
        let tree = tools_dir().join("debian-12");
        if !tree.exists() {
            bootstrap(&tree)?;
        }
        // The machine may be on another network by now.
        for file in ["etc/hosts", "etc/resolv.conf"] {
            if let Ok(text) = fs::read(Path::new("/").join(file)) {
                fs::write(tree.join(file), text)?;
            }
        }
        let system = Self(Some(tree));
        REFRESHED.call_once(|| {
            // One unreachable repository fails this, and may not be the one that we need.
            let _ = (system.command("apt-get").args(["update", "--quiet=2"])).run();
        });
        Ok(system)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = command(if self.0.is_some() { "chroot" } else { "env" });
        command.args(&self.0).arg(program).env("LC_ALL", "C");
        command.env_remove("TMPDIR");
        command
    }
}

fn bootstrap(tree: &Path) -> Result<()> {
    packages::ensure(&[DEBOOTSTRAP])?;
    announce(&format!("a small Debian 12 into {}", tree.display()));
    fs::create_dir_all(tools_dir())?;
    let work = tempfile::tempdir_in(tools_dir())?;
    let draft = work.path().join("root");
    // It mounts /proc there, and must not leave it mounted if it is interrupted.
    command("unshare")
        .args([
            "--mount",
            "debootstrap",
            "--variant=minbase",
            INCLUDED,
            SUITE,
        ])
        .arg(&draft)
        .args(env::var_os(MIRROR))
        .run()
        .with_context(|| format!("fetching Debian 12; {MIRROR} can name another mirror"))?;

    // Linux 6.12 is only among the security updates, which mirrors keep beside the archive.
    let list = draft.join("etc/apt/sources.list");
    let sources = fs::read_to_string(&list)?;
    let mirror = words_after("deb", &sources).next();
    let mirror = mirror.context("debootstrap has recorded no mirror")?;
    let mirror = mirror.trim_end_matches('/');
    let security = format!("deb {mirror}-security {SUITE}-security main\n");
    fs::write(list, sources + &security)?;
    Ok(fs::rename(draft, tree)?)
}

fn words_after<'a>(label: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(label)).then(|| words.next())?
    })
}
