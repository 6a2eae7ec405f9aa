//! A node in QEMU, for what this machine's kernel may lack. Its one link is a tap device of the lab's.

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::vm::Vm;

const RUNTIME: [&str; 7] = [
    "usr/bin/containerd",
    "usr/bin/containerd-shim-runc-v2",
    "usr/bin/ctr",
    "usr/lib/cni/bridge",
    "usr/lib/cni/host-local",
    "usr/lib/cni/loopback",
    "usr/sbin/runc",
];

/// The command that boots it. `links` are lines for `ip`, and `init` runs in `folder`.
pub fn command(
    folder: &Path,
    runtime: &Path,
    tap: &str,
    links: &str,
    init: &str,
) -> Result<Command> {
    let mut vm = Vm::new("6.12")?;
    vm.add_the_lab()?;
    vm.add_programs(&["chroot", "kubelet", "mktemp", "sleep", "umount"])?;
    for program in RUNTIME.map(|path| runtime.join(path)) {
        vm.files.program(&program, &program)?;
    }
    vm.files.copy(folder, folder)?;
    for name in ["kubeconfig", "sluice.tar", "tls.crt", "workloads.tar"] {
        let path = folder.with_file_name(name);
        vm.files.copy(&path, &path)?;
    }
    for (path, content) in [
        ("/etc/hosts", "127.0.0.1 localhost\n"),
        ("/etc/os-release", "PRETTY_NAME=\"Lab\"\n"),
        ("/etc/passwd", "root:x:0:0::/:/bin/sh\n"),
        ("/etc/resolv.conf", ""),
    ] {
        vm.files.file(path, content.as_bytes())?;
    }
    for path in ["/root", "/var/lib", "/var/log"] {
        vm.files.folder(path)?;
    }
    // runc cannot pivot away from the initramfs itself, but it can from a bind mount of it.
    let mut qemu = vm.into_command(&format!(
        "modprobe --all ip_vs nf_conntrack overlay virtio_net
         echo 'link set lo up\n{links}' | ip -batch -
         echo 1 >/proc/sys/net/ipv4/ip_forward
         mount --rbind / /root
         cd /root
         mount --move . /
         chroot . sh -ec 'cd {}; exec {init}'",
        folder.display()
    ))?;
    // Go hashes with AVX2 where it can, which is slow to emulate.
    qemu.args(["-cpu", "Westmere", "-m", "3072", "-nic"]);
    qemu.arg(format!(
        "tap,model=virtio-net-pci,ifname={tap},script=no,downscript=no"
    ));
    Ok(qemu)
}
