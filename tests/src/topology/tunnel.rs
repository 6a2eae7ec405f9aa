//! A link with no Ethernet header, as WireGuard's: two tun devices, and a thread that joins them.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags, poll},
};

use crate::{Machine, address::Addresses};

const DEVICE: [u8; 4] = *b"tun0";

/// The devices go when this is dropped.
pub struct Tunnel {
    stopped: Arc<AtomicBool>,
    relay: Option<JoinHandle<()>>,
}

impl Tunnel {
    /// Gives `remote`, which has no link yet, its addresses and a default route through `node`.
    pub fn new(node: &Machine, remote: &Machine) -> Result<Self> {
        let ends = [node.enter(open)?, remote.enter(open)?];
        let Addresses { v4, v6 } = remote.addresses();
        node.ip(&format!(
            "link set tun0 up\nroute add {v4} dev tun0\nroute add {v6} dev tun0"
        ))?;
        remote.ip(&format!(
            "link set tun0 up
             address add {v4} dev tun0
             address add {v6} dev tun0 nodad
             route add 0.0.0.0/0 dev tun0
             route add ::/0 dev tun0"
        ))?;
        let stopped = Arc::<AtomicBool>::default();
        let is_stopped = Arc::clone(&stopped);
        let relay = Some(thread::spawn(move || relay(&ends, &is_stopped)));
        Ok(Self { stopped, relay })
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.relay.take().map(JoinHandle::join);
    }
}

fn open() -> Result<File> {
    /// `struct ifreq`, as far as it matters here.
    #[repr(C, align(8))]
    struct Request([u8; 16], libc::c_short, [u8; 22]);

    let file = File::options().read(true).write(true).open("/dev/net/tun");
    let file = file.context("this kernel has no /dev/net/tun")?;
    let mut request = Request(
        [0; 16],
        (libc::IFF_TUN | libc::IFF_NO_PI).try_into()?,
        [0; 22],
    );
    request.0[..DEVICE.len()].copy_from_slice(&DEVICE);
    // SAFETY: the call takes an `ifreq`, and `request` has its size and layout.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(file)
}

fn relay(ends: &[File; 2], stopped: &AtomicBool) {
    let mut packet = [0; 2048];
    while !stopped.load(Ordering::SeqCst) {
        let mut ready = ends
            .each_ref()
            .map(|end| PollFd::new(end.as_fd(), PollFlags::POLLIN));
        let _ = poll(&mut ready, 20_u8);
        for from in (0..2).filter(|&end| ready[end].any() == Some(true)) {
            // The client notices a lost packet.
            let length = (&ends[from]).read(&mut packet);
            let _ = length.and_then(|length| (&ends[1 - from]).write(&packet[..length]));
        }
    }
}
