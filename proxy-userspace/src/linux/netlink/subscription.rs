//! Wakes its owner when a multicast group has a message.

use std::{
    io::{self, Read as _},
    os::fd::AsFd as _,
};

use anyhow::Result;
use nix::{
    libc::{ENOBUFS, MSG_DONTWAIT},
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{LONGEST_MESSAGE, Netlink};

pub struct Subscription(AsyncFd<socket2::Socket>);

impl Subscription {
    pub fn new(protocol: isize, group: u32) -> Result<Self> {
        Self::to_all(protocol, &[group])
    }

    pub fn to_all(protocol: isize, groups: &[u32]) -> Result<Self> {
        let Netlink { socket, .. } = Netlink::open(protocol)?;
        socket.set_non_blocking(true)?;
        // Within a user namespace this fails, and an overrun is merely more likely.
        let _ = setsockopt(&socket, RcvBufForce, &(4 << 20));
        for &group in groups {
            socket.add_membership(group)?;
        }
        let socket = socket.as_fd().try_clone_to_owned()?;
        // SAFETY: The socket owns its descriptor, and is never replaced.
        let registered =
            unsafe { AsyncFd::register_with_interest(socket.into(), Interest::READABLE) };
        Ok(Self(registered.map_err(io::Error::from)?))
    }

    /// Waits for messages, and takes those behind them too. Returns `None` if some were lost, and
    /// then empties the queue. It is safe to cancel.
    pub async fn receive(&self) -> io::Result<Option<Vec<u8>>> {
        const MOST_DATAGRAMS: usize = 1024;
        let mut ready = self.0.readable().await?;
        let (mut all, mut datagram) = (Vec::new(), vec![0; LONGEST_MESSAGE]);
        for _ in 0..MOST_DATAGRAMS {
            match ready.get_inner().read(&mut datagram) {
                Ok(length) => all.extend(&datagram[..length]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready.clear_ready();
                    break;
                }
                Err(error) if error.raw_os_error() == Some(ENOBUFS) => {
                    return self.discard().map(|()| None);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Some(all))
    }

    /// Waits for messages, whatever they say. It is safe to cancel.
    pub async fn notified(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        self.discard()?;
        ready.clear_ready();
        Ok(())
    }

    fn discard(&self) -> io::Result<()> {
        loop {
            match self.0.get_ref().recv_with_flags(&mut [], MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() != Some(ENOBUFS) => return Err(error),
                _ => {}
            }
        }
    }
}
