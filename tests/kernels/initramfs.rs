//! A guest's whole filesystem, as the `newc` cpio archive that the kernel unpacks.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{BufWriter, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;

pub struct Initramfs {
    archive: BufWriter<File>,
    written: BTreeSet<PathBuf>,
}

impl Initramfs {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self {
            archive: BufWriter::new(File::create(path)?),
            written: BTreeSet::from(["/".into()]),
        })
    }

    pub fn folder(&mut self, at: impl AsRef<Path>) -> Result<()> {
        self.add(at.as_ref(), FOLDER, &[])
    }

    pub fn file(&mut self, at: impl AsRef<Path>, content: &[u8]) -> Result<()> {
        self.add(at.as_ref(), PROGRAM, content)
    }

    /// Copies a file or a whole folder, following links.
    pub fn copy(&mut self, from: &Path, at: &Path) -> Result<()> {
        let found = fs::metadata(from).with_context(|| format!("reading {}", from.display()))?;
        if !found.is_dir() {
            return self.add(at, found.mode(), &fs::read(from)?);
        }
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            self.copy(&entry.path(), &at.join(entry.file_name()))?;
        }
        Ok(())
    }

    /// Copies a program and its shared libraries.
    pub fn program(&mut self, from: &Path, at: impl AsRef<Path>) -> Result<()> {
        self.copy(from, at.as_ref())?;
        // This fails for a static program, and then names nothing.
        let listing = Command::new("ldd").arg(from).output()?.stdout;
        let listing = String::from_utf8(listing)?;
        let libraries = listing.split_whitespace().map(Path::new);
        for library in libraries.filter(|word| word.is_absolute()) {
            self.copy(library, library)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.write(b"TRAILER!!!", 0, &[])?;
        Ok(self.archive.flush()?)
    }

    fn add(&mut self, at: &Path, mode: u32, content: &[u8]) -> Result<()> {
        if !self.written.insert(at.to_owned()) {
            return Ok(());
        }
        self.folder(at.parent().context("a path must start at the root")?)?;
        self.write(at.strip_prefix("/")?.as_os_str().as_bytes(), mode, content)
    }

    fn write(&mut self, name: &[u8], mode: u32, content: &[u8]) -> Result<()> {
        let (inode, mode) = (self.written.len(), mode.try_into()?);
        let (size, name_size) = (content.len(), name.len() + 1);
        let mut header = b"070701".to_vec();
        for field in [inode, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name_size, 0] {
            write!(header, "{field:08x}")?;
        }
        header.extend(name);
        header.push(0);
        for part in [&header, content] {
            let padding = part.len().next_multiple_of(4) - part.len();
            self.archive.write_all(part)?;
            self.archive.write_all(&[0; 3][..padding])?;
        }
        Ok(())
    }
}
