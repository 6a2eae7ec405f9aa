//! QEMU, and the kernels that the tests boot in it.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use anyhow::{Context, Result};

use super::debian;
use crate::{
    process::{Run, command, is_installed, tools_bin},
    toolchain::tools_dir,
};

const QEMU: &str = "qemu-system-x86_64";

#[derive(Clone, Copy)]
pub struct Kernel {
    series: &'static str,
    metapackage: &'static str,
}

/// The oldest kernel that Sluice supports. It has no TCX.
pub const OLDEST: Kernel = Kernel {
    series: "6.1",
    metapackage: "linux-image-cloud-amd64",
};
pub const WITH_TCX: Kernel = Kernel {
    series: "6.12",
    metapackage: "linux-image-6.12-cloud-amd64",
};

pub fn ensure_qemu() -> Result<()> {
    if is_installed(QEMU) {
        return Ok(());
    }
    let root = tools_dir().join("qemu");
    if !root.exists() {
        let packages = debian::with_missing_dependencies("qemu-system-x86")?;
        debian::unpack(&packages, &root)?;
    }
    let launcher = format!(
        "#!/bin/sh\n\
         usr='{}/usr' lib=lib/x86_64-linux-gnu\n\
         export LD_LIBRARY_PATH=\"$usr/$lib:$usr/../$lib\"\n\
         export QEMU_MODULE_DIR=\"$usr/$lib/qemu\"\n\
         exec \"$usr/bin/{QEMU}\" -L \"$usr/share/qemu\" -L \"$usr/share/seabios\" \"$@\"\n",
        root.display()
    );
    fs::create_dir_all(tools_bin())?;
    let path = tools_bin().join(QEMU);
    fs::write(&path, launcher)?;
    Ok(fs::set_permissions(
        path,
        fs::Permissions::from_mode(0o755),
    )?)
}

impl Kernel {
    fn root(self) -> PathBuf {
        tools_dir().join(format!("linux-{}", self.series))
    }

    pub fn ensure(self) -> Result<()> {
        if self.root().exists() {
            return Ok(());
        }
        debian::unpack(&[debian::behind(self.metapackage)?], &self.root())
    }

    /// Writes the tables by which a guest's `modprobe` finds the modules.
    pub fn index_modules(self) -> Result<()> {
        let modules = fs::read_dir(self.root().join("lib/modules"))?.next();
        let modules = modules.context("the kernel has no modules")??;
        if modules.path().join("modules.dep").exists() {
            return Ok(());
        }
        command("depmod")
            .arg("--basedir")
            .arg(self.root())
            .arg(modules.file_name())
            .run()
    }
}
