//! One of Debian's kernels in QEMU, which runs a shell script. The kubelet's test includes this
//! file too.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::initramfs::Initramfs;

const INSTALL: &str = "`cargo xtask test --kernels` installs it";
/// The console shows this and the script's exit code. The guest then waits for a line.
pub const ENDED: &str = "the script ended with ";

const LAB_PROGRAMS: &str = "bpftool bridge cat conntrack ethtool ip ip6tables ip6tables-restore \
    ip6tables-save ipset iptables iptables-restore iptables-save ls modprobe nft nsenter nstat \
    setpriv ss tc unshare";
/// Under `kernel/` among the modules. The others would only make the boot slow.
const MODULES: &str = "arch/x86/crypto crypto drivers/net/bonding drivers/net/dummy.ko \
    drivers/net/net_failover.ko drivers/net/tun.ko drivers/net/veth.ko drivers/net/virtio_net.ko \
    drivers/net/vxlan drivers/net/wireguard fs/fscache fs/lockd fs/netfs fs/nfs fs/nfs_common \
    fs/overlayfs lib net";

pub struct Vm {
    /// The kernel's package, unpacked.
    package: PathBuf,
    archive: PathBuf,
    pub files: Initramfs,
}

impl Vm {
    /// A guest with a shell.
    pub fn new(series: &str) -> Result<Self> {
        let package = Path::new(env!("LAB_TOOLS")).with_file_name(format!("linux-{series}"));
        ensure!(package.exists(), "Linux {series} is missing: {INSTALL}");
        let archive = lab::scratch("vm")?.join("initramfs");
        let mut files = Initramfs::create(&archive)?;
        for folder in ["/dev", "/proc", "/run", "/sys", "/tmp"] {
            files.folder(folder)?;
        }
        let mut vm = Self {
            package,
            archive,
            files,
        };
        vm.add_programs(&["sh", "mount"])?;
        Ok(vm)
    }

    pub fn add_programs(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            let found = which::which(name).with_context(|| format!("{name}: {INSTALL}"))?;
            self.files.program(&found, Path::new("/bin").join(name))?;
        }
        Ok(())
    }

    /// Adds the programs and the modules that the lab's scenarios use.
    pub fn add_the_lab(&mut self) -> Result<()> {
        self.add_programs(&LAB_PROGRAMS.split_whitespace().collect::<Vec<_>>())?;
        // The kernel runs this one.
        self.files
            .program(&lab::tool("modprobe")?, "/sbin/modprobe")?;
        for path in iptables_files()?.map(Path::new) {
            self.files.copy(path, path)?;
        }
        let release = fs::read_dir(self.package.join("lib/modules"))?.next();
        let release = release.context("the kernel has no modules")??.path();
        ensure!(
            release.join("modules.dep").exists(),
            "modules.dep is missing: {INSTALL}"
        );
        self.add_modules(&release, &release)
    }

    /// Copies the wanted modules below `folder`, and the tables that list them.
    fn add_modules(&mut self, release: &Path, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let (path, kernel) = (entry?.path(), release.join("kernel"));
            let is_wanted = match path.strip_prefix(&kernel) {
                Ok(module) => {
                    let module = module.to_string_lossy();
                    MODULES
                        .split_whitespace()
                        .any(|part| module.starts_with(part))
                }
                Err(_) => path.is_file(),
            };
            if is_wanted {
                let at = Path::new("/").join(path.strip_prefix(&self.package)?);
                self.files.copy(&path, &at)?;
            } else if path.starts_with(kernel) && path.is_dir() {
                self.add_modules(release, &path)?;
            }
        }
        Ok(())
    }

    /// The command that boots the guest, with no network and its console on the standard streams.
    pub fn into_command(mut self, script: &str) -> Result<Command> {
        let init = format!(
            "#!/bin/sh -e\n\
             trap 'echo \"{ENDED}$?\"; read -r _' EXIT\n\
             export PATH=/bin SLUICE=/bin/sluice LAB_EMULATED=1\n\
             mount -t proc proc /proc\n\
             mount -t sysfs sysfs /sys\n\
             mount -t devtmpfs dev /dev\n\
             [ ! -e /bin/modprobe ] || modprobe --all br_netfilter tun\n\
             {script}\n"
        );
        self.files.file("/init", init.as_bytes())?;
        self.files.finish()?;

        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "tcg", "-cpu", "max"])
            .args(["-m", "2048", "-nodefaults", "-display", "none"])
            .args(["-serial", "stdio", "-no-reboot", "-kernel"])
            .arg(image(&self.package)?)
            .arg("-initrd")
            .arg(&self.archive)
            .args([
                "-append",
                "console=ttyS0 loglevel=3 panic=-1 mitigations=off",
            ]);
        Ok(qemu)
    }
}

fn image(package: &Path) -> Result<PathBuf> {
    let mut files = fs::read_dir(package.join("boot"))?.flatten();
    let image = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
    Ok(image.context("the kernel's package has no image")?.path())
}

/// What `iptables` reads as it runs. Its extensions come first, where Debian, Fedora or Arch has them.
pub fn iptables_files() -> Result<[&'static str; 2]> {
    let folders = [
        "/usr/lib/x86_64-linux-gnu/xtables",
        "/usr/lib64/xtables",
        "/usr/lib/xtables",
    ];
    let found = folders.into_iter().find(|it| Path::new(it).is_dir());
    let extensions = found.with_context(|| format!("iptables has no extensions in {folders:?}"))?;
    Ok([extensions, "/etc/protocols"])
}
