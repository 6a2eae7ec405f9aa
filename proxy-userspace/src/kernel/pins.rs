//! Where things are pinned, and the lock that lets one process change them.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

const BPFFS: &str = "/sys/fs/bpf";
pub const ROOT: &str = "/sys/fs/bpf/sluice";

pub fn maps() -> PathBuf {
    Path::new(ROOT).join("maps")
}

pub fn programs() -> PathBuf {
    Path::new(ROOT).join("programs")
}

pub fn links() -> PathBuf {
    Path::new(ROOT).join("links")
}

/// Unpins `path`, if it is pinned.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("unpinning {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// Detaches and unpins the link at `path`, if there is one.
pub fn remove_link(path: &Path) -> Result<()> {
    // Unpinning detaches it in any case.
    let _ = super::syscall::detach_link(path);
    remove(path)
}

/// The right to change the pins. The kernel takes it back when the process ends, however it ends.
pub struct Lock {
    _folder: File,
}

impl Lock {
    pub fn acquire() -> Result<Self> {
        let is_bpffs = statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC);
        ensure!(
            is_bpffs,
            "no BPF filesystem at {BPFFS}: run `mount -t bpf bpf {BPFFS}`"
        );
        for folder in [maps(), programs(), links()] {
            fs::create_dir_all(&folder)
                .with_context(|| format!("creating {}", folder.display()))?;
        }
        let folder = File::open(ROOT).with_context(|| format!("opening {ROOT}"))?;
        // `is_held` takes the lock for a moment, and an agent that was just killed still has it.
        for _ in 0..100 {
            match folder.try_lock() {
                Ok(()) => return Ok(Self { _folder: folder }),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::Error(error)) => return Err(error).context("locking the pins"),
            }
        }
        bail!("a Sluice agent is running on this node: stop it first")
    }

    pub fn is_held() -> Result<bool> {
        let folder = File::open(ROOT).with_context(|| format!("opening {ROOT}"))?;
        Ok(matches!(
            folder.try_lock_shared(),
            Err(TryLockError::WouldBlock)
        ))
    }
}
