//! Where things are pinned, and the lock that lets one process change them.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt as _, MetadataExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    mount::{MountFlags, mount},
};

use super::syscall::Link;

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

/// Unpins all that is in `folder`, if there is one.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("removing {}", folder.display()))
        }
        _ => Ok(()),
    }
}

/// Detaches and unpins the link at `path`, if there is one.
pub fn remove_link(path: &Path) -> Result<()> {
    // Unpinning detaches it in any case.
    let _ = Link::open(path).and_then(|link| link.detach());
    remove(path)
}

/// Has `create` make an entry beside `path`, and puts that in its place in one step.
pub fn replace(path: &Path, create: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = draft_of(path);
    remove(&draft)?;
    create(&draft)?;
    Ok(fs::rename(draft, path)?)
}

/// Has two paths change places in one step.
pub fn exchange(one: &Path, other: &Path) -> Result<()> {
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

pub fn draft_of(path: &Path) -> PathBuf {
    let mut draft = path.as_os_str().to_owned();
    draft.push("-new");
    draft.into()
}

pub fn create_folder(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("creating {}", folder.display()))
}

pub fn has_bpffs() -> bool {
    statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

pub fn mount_if_missing() -> Result<()> {
    if has_bpffs() {
        return Ok(());
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("bpf", BPFFS, "bpf", flags, c"mode=700")
        .with_context(|| format!("mounting a BPF filesystem at {BPFFS}"))
}

/// Makes sure of the folders, and that no other user can open them: whoever can, can lock them.
pub fn prepare() -> Result<()> {
    ensure!(
        has_bpffs(),
        "no BPF filesystem at {BPFFS}: run `mount -t bpf bpf {BPFFS}`"
    );
    create_folder(Path::new(ROOT))?;
    let root = fs::symlink_metadata(ROOT)?;
    ensure!(
        root.is_dir() && [0, fs::metadata("/proc/self")?.uid()].contains(&root.uid()),
        "{ROOT} is not a folder of root's: remove it"
    );
    if root.mode() & 0o077 != 0 {
        fs::set_permissions(ROOT, Permissions::from_mode(0o700))?;
    }
    [maps(), programs(), links()]
        .iter()
        .try_for_each(|folder| create_folder(folder))
}

/// Whether `folder` is still the one at [`ROOT`].
pub fn is_root(folder: &File) -> bool {
    let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| found.ino());
    inode(folder.metadata()) == inode(fs::metadata(ROOT))
}

/// The right to change the pins. The kernel takes it back when the process ends, however it ends.
pub struct Lock {
    folder: File,
}

impl Lock {
    pub fn acquire() -> Result<Self> {
        // An agent that was just killed still has it.
        Self::acquire_within(100)
    }

    fn acquire_within(tries: u32) -> Result<Self> {
        for _ in 0..tries {
            if let Some(lock) = Self::try_acquire()? {
                return Ok(lock);
            }
            thread::sleep(Duration::from_millis(20));
        }
        bail!("a Sluice agent is running on this node: stop it first")
    }

    pub fn try_acquire() -> Result<Option<Self>> {
        prepare()?;
        let folder = File::open(ROOT).with_context(|| format!("opening {ROOT}"))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(Self { folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).context("locking the pins"),
        }
    }

    /// Locks the folder anew if someone has removed it.
    pub fn renew(&mut self) -> Result<()> {
        if !is_root(&self.folder) {
            // Others take the lock for a moment, to look. One that keeps it is writing already.
            *self =
                Self::acquire_within(10).with_context(|| format!("{ROOT} has been replaced"))?;
        }
        Ok(())
    }

    pub fn is_held() -> Result<bool> {
        let folder = File::open(ROOT).with_context(|| format!("opening {ROOT}"))?;
        Ok(Self::is_held_on(&folder))
    }

    /// `folder` need not be at [`ROOT`] any more.
    pub fn is_held_on(folder: &File) -> bool {
        let attempt = folder
            .try_lock_shared()
            .and_then(|()| folder.unlock().map_err(TryLockError::Error));
        matches!(attempt, Err(TryLockError::WouldBlock))
    }
}
