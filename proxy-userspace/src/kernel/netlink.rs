//! Blocking netlink, for the few questions whose answers must be read whatever else they hold.
//!
//! rtnetlink drops a message that has one attribute it cannot parse. A dropped qdisc or filter
//! would be one that the shortcut skips.

use std::{io, os::fd::OwnedFd};

use bytemuck::{Pod, Zeroable};
use netlink_sys::Socket;
use nix::libc::{self, MSG_DONTWAIT};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NlasIterator,
};
use tokio::io::{Interest, unix::AsyncFd};

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self {
            socket,
            sequence: 0,
        })
    }

    /// Gives the payload of each answer.
    pub fn ask(&mut self, kind: u16, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, NLM_F_ACK, request)
    }

    pub fn dump(&mut self, kind: u16, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, NLM_F_DUMP, request)
    }

    fn exchange(&mut self, kind: u16, flags: u16, request: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.sequence = self.sequence.wrapping_add(1);
        let length = size_of::<Header>() + request.len();
        let header = Header {
            length: length.try_into().map_err(io::Error::other)?,
            kind,
            flags: flags | NLM_F_REQUEST,
            sequence: self.sequence,
            port: 0,
        };
        let message = [bytemuck::bytes_of(&header), request].concat();
        self.socket.send(&message, 0)?;
        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            for (header, payload) in messages(&datagram) {
                match header.kind {
                    _ if header.sequence != self.sequence => {}
                    NLMSG_DONE | NLMSG_ERROR => {
                        return match split::<i32>(payload) {
                            Some((code @ ..0, _)) => Err(io::Error::from_raw_os_error(-code)),
                            _ => Ok(answers),
                        };
                    }
                    _ => answers.push(payload.to_vec()),
                }
            }
        }
    }
}

fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = split::<Header>(datagram)?;
        let length = header.length as usize;
        let payload = datagram.get(size_of::<Header>()..length)?;
        datagram = (datagram.get(length.next_multiple_of(4)..)).unwrap_or_default();
        Some((header, payload))
    })
}

/// A payload's fixed part, and its attributes.
pub fn split<T: Pod>(payload: &[u8]) -> Option<(T, &[u8])> {
    let (fixed, rest) = payload.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(fixed), rest))
}

pub fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let mut all = NlasIterator::new(attributes).map_while(Result::ok);
    all.find(|found| found.kind() == kind)
        .map(|found| found.value().to_vec())
}

/// Rings when a multicast group has a message, whatever that says.
pub struct Bell(AsyncFd<socket2::Socket>);

impl Bell {
    pub fn new(protocol: isize, group: u32) -> io::Result<Self> {
        let Netlink { socket, .. } = Netlink::open(protocol)?;
        socket.add_membership(group)?;
        let socket: OwnedFd = std::os::fd::AsFd::as_fd(&socket).try_clone_to_owned()?;
        // SAFETY: The socket owns its descriptor, and is never replaced.
        let registered =
            unsafe { AsyncFd::register_with_interest(socket.into(), Interest::READABLE) };
        Ok(Self(registered?))
    }

    /// It is safe to cancel.
    pub async fn rung(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        loop {
            match ready.get_inner().recv_with_flags(&mut [], MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
                _ => {}
            }
        }
        ready.clear_ready();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_come_back_whole_and_garbage_ends_them(
            payloads: Vec<Vec<u8>>,
            garbage in prop::collection::vec(any::<u8>(), 0..16),
        ) {
            let mut datagram = Vec::new();
            for payload in &payloads {
                let length = (size_of::<Header>() + payload.len()).try_into().unwrap();
                datagram.extend(bytemuck::bytes_of(&Header { length, ..Header::default() }));
                datagram.extend(payload);
                datagram.resize(datagram.len().next_multiple_of(4), 0);
            }
            datagram.extend(garbage);
            let found: Vec<_> = messages(&datagram).map(|(_, payload)| payload.to_vec()).collect();
            prop_assert_eq!(found, payloads);
        }
    }
}
