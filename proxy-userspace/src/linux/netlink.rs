//! A blocking netlink socket, for what the packet crates cannot do.
//!
//! Netfilter's tables can have millions of entries, and those crates allocate for every attribute.
//! Here a dump is read in place, a datagram at a time, and changes are sent many at once. Those
//! crates also drop a message that has one attribute they cannot parse, and a dropped qdisc or
//! filter would be one that the fast path skips.

mod subscription;
mod wire;

use std::{fmt, io};

use anyhow::{Result, bail};
use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};
use nix::{
    errno::Errno,
    libc::MSG_DONTWAIT,
    sys::socket::{
        setsockopt,
        sockopt::{RcvBufForce, SndBufForce},
    },
};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP};

use self::wire::Reply;
pub use self::{
    subscription::Subscription,
    wire::{Attributes, Header, Message, Writer, messages},
};

/// The kernel fills no larger datagram.
const DATAGRAM: usize = 32 << 10;
/// But one link's other names alone may take 64 KiB.
const LONGEST_MESSAGE: usize = 128 << 10;

pub struct Netlink {
    socket: Socket,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn netfilter() -> Result<Self> {
        Self::open(NETLINK_NETFILTER)
    }

    /// On a generic socket, the number that a subsystem's requests have, if the kernel has it.
    pub fn generic_subsystem(&mut self, name: &str) -> Result<Option<u16>> {
        const GET_FAMILY: Header = Header::new(16, [3, 1, 0, 0]);
        const ID: u16 = 1;
        const NAME: u16 = 2;
        let mut id = None;
        if_present(self.ask(
            GET_FAMILY,
            |request| _ = request.text(NAME, name),
            |family| id = family.array(ID).map(u16::from_ne_bytes),
        ))?;
        Ok(id)
    }

    pub fn open(protocol: isize) -> Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        Ok(Self {
            socket,
            buffer: Vec::with_capacity(DATAGRAM),
        })
    }

    /// A socket for netfilter's notices to these groups. It loses what it has no room for.
    pub fn listening(groups: &[u32]) -> Result<Self> {
        const ROOM: usize = 8 << 20;
        let netlink = Self::netfilter()?;
        netlink.socket.set_no_enobufs(true)?;
        // If this is refused, the usual room must do.
        let _ = setsockopt(&netlink.socket, RcvBufForce, &ROOM);
        for &group in groups {
            netlink.socket.add_membership(group)?;
        }
        Ok(netlink)
    }

    /// Visits the notices that have come, without waiting. It returns under a flood too.
    pub fn take_notices(&mut self, mut visit: impl FnMut(Message<'_>)) -> Result<()> {
        const MOST_DATAGRAMS: usize = 4096;
        for _ in 0..MOST_DATAGRAMS {
            match self.receive(MSG_DONTWAIT) {
                Err(Errno::EAGAIN) => break,
                other => other?,
            }
            messages(&self.buffer)
                .filter(|it| it.subsystem != 0)
                .for_each(&mut visit);
        }
        Ok(())
    }

    /// Visits each object, with its family. A dump that fails is left half read, so it uses the
    /// socket up. One that the kernel had to interrupt fails at its end.
    pub fn dump(
        mut self,
        header: Header,
        filter: impl FnOnce(&mut Writer),
        visit: impl FnMut(u8, Attributes<'_>) -> Result<()>,
    ) -> Result<()> {
        self.exchange(header.with(NLM_F_DUMP), filter, visit)
    }

    /// The same, for a visitor that cannot fail, so that the socket can be used again.
    pub fn dump_whole(
        &mut self,
        header: Header,
        filter: impl FnOnce(&mut Writer),
        visit: impl FnMut(Attributes<'_>),
    ) -> Result<()> {
        self.gather(header.with(NLM_F_DUMP), filter, visit)
    }

    /// Returns a dump as it came, for a reader that needs the messages' preambles. It may have gaps.
    pub fn dump_raw(mut self, header: Header, filter: impl FnOnce(&mut Writer)) -> Result<Vec<u8>> {
        let (mut request, mut all) = (Writer::default(), Vec::new());
        request.message(header.with(NLM_F_DUMP), filter);
        self.socket.send(request.bytes(), 0)?;
        self.buffer.reserve(LONGEST_MESSAGE);
        loop {
            self.receive(0)?;
            all.extend(&self.buffer);
            for reply in wire::replies(&self.buffer) {
                if let Reply::End(outcome) = reply {
                    return Ok(outcome.map(|()| all)?);
                }
            }
        }
    }

    /// Makes one request, and visits its answer if it has one.
    pub fn ask(
        &mut self,
        header: Header,
        attributes: impl FnOnce(&mut Writer),
        visit: impl FnMut(Attributes<'_>),
    ) -> Result<()> {
        self.gather(header.with(NLM_F_ACK), attributes, visit)
    }

    fn gather(
        &mut self,
        header: Header,
        attributes: impl FnOnce(&mut Writer),
        mut visit: impl FnMut(Attributes<'_>),
    ) -> Result<()> {
        self.exchange(header, attributes, |_, answer| {
            visit(answer);
            Ok(())
        })
    }

    /// Sends requests that ask for no answer, and returns the errors of those that failed.
    pub fn tell(&mut self, requests: &Writer) -> Result<Vec<Errno>> {
        let bytes = requests.bytes();
        if bytes.len() > DATAGRAM {
            // If this is refused, sending says whether it was needed.
            let _ = setsockopt(&self.socket, SndBufForce, &(2 * bytes.len()));
        }
        // The kernel has carried them all out when this returns.
        self.socket.send(bytes, 0)?;
        let mut errors = Vec::new();
        self.drain(|reply| {
            if let Reply::End(Err(error)) = reply {
                errors.push(error);
            }
            Ok(())
        })?;
        Ok(errors)
    }

    fn drain(&mut self, mut visit: impl FnMut(Reply<'_>) -> Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        loop {
            match self.receive(MSG_DONTWAIT) {
                Ok(()) => wire::replies(&self.buffer).try_for_each(&mut visit)?,
                Err(Errno::EAGAIN) => return outcome,
                // Errors that stayed in the queue would be taken for the next request's.
                Err(Errno::ENOBUFS) => outcome = Err(Errno::ENOBUFS.into()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn exchange(
        &mut self,
        header: Header,
        attributes: impl FnOnce(&mut Writer),
        mut visit: impl FnMut(u8, Attributes<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut request = Writer::default();
        request.message(header, attributes);
        self.socket.send(request.bytes(), 0)?;
        let mut is_whole = true;
        loop {
            self.receive(0)?;
            for reply in wire::replies(&self.buffer) {
                match reply {
                    Reply::Object(family, attributes) => visit(family, attributes)?,
                    Reply::Interrupted => is_whole = false,
                    Reply::End(Ok(())) if !is_whole => bail!(Interrupted),
                    Reply::End(outcome) => return Ok(outcome?),
                }
            }
        }
    }

    fn receive(&mut self, flags: i32) -> Result<(), Errno> {
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, flags) {
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(Errno::from_raw(error.raw_os_error().unwrap_or(0))),
            }
        }
    }
}

/// The error of a dump during which something changed. For nftables, that is any table.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the table changed while it was read")
    }
}

/// The kernel's part in an error.
pub fn errno(error: &anyhow::Error) -> Option<Errno> {
    let of_io = || error.downcast_ref::<io::Error>()?.raw_os_error();
    let direct = error.downcast_ref().copied();
    direct.or_else(|| of_io().map(Errno::from_raw))
}

/// Returns `None` where the object is not there.
pub fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if errno(&error) == Some(Errno::ENOENT) => Ok(None),
        other => other.map(Some),
    }
}
