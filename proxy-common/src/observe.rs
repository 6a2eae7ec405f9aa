//! What the programs tell the CLI: events for `trace`, counts for `top`, results for `explain`.

use bytemuck::{Pod, Zeroable};

use crate::{
    net::{Address, L4Addr, Tuple},
    service::{ClientKind, ClientPolicy, Frontend, ServiceId},
    time::Instant,
};

/// Says that a process is there. The process renews it, so one that is killed costs nothing for
/// long. The `listeners` map holds those of `trace` and `top`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Lease {
    /// All zeros when nobody listens.
    pub renewed_at: Instant,
}

impl Lease {
    /// The entries' indices.
    pub const TRACE: u32 = 0;
    pub const TOP: u32 = 1;
    /// In milliseconds.
    pub const TERM: u32 = 5000;

    pub fn is_held(self, now: Instant) -> bool {
        self.renewed_at != Instant::default() && now.since(self.renewed_at) < Self::TERM
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct EventKind(u16);

impl EventKind {
    pub const OPENED: Self = Self(0);
    /// The handshake is complete, or the UDP answered.
    pub const ANSWERED: Self = Self(1);
    pub const CLOSED: Self = Self(2);
    /// Its backend had gone, and it is about to pick again.
    pub const RESELECTED: Self = Self(3);
    /// A packet was dropped or refused.
    pub const STOPPED: Self = Self(4);
    /// An ICMP error has said that the backend's port is closed.
    pub const CLOSED_PORT: Self = Self(5);
}

/// A record of the `events` ring.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// A flow's key, or a stopped packet's own tuple.
    pub tuple: Tuple,
    /// All zeros for a stopped packet.
    pub backend: L4Addr,
    /// [`ServiceId::NONE`] if the packet matched no Service port.
    pub service: ServiceId,
    pub what: EventKind,
    /// The [counter](crate::counter::Counter) of a stopped packet.
    pub reason: u16,
}

/// The counts for one Service port, while `top` listens.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ServiceStats {
    pub flows: u64,
    pub packets: u64,
    pub bytes: u64,
    pub drops: u64,
}

/// The input and the output of the `sluice_explain` program, [`Explanation::OFFSET`] bytes into
/// the frame of a test run. The caller fills in `key` and `device`, and the rest with zeros.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Explanation {
    /// Of the first packet of a flow.
    pub key: Tuple,
    /// All zeros unless a backend was picked.
    pub backend: L4Addr,
    /// The node that the flow would be relayed to, for direct server return, or all zeros.
    pub relay: Address,
    /// Its `service` is [`ServiceId::NONE`] if none matches.
    pub frontend: Frontend,
    /// The device that the packet would come in by: the loopback device for the host's own.
    pub device: u32,
    pub client: ClientKind,
    pub policy: ClientPolicy,
    /// Not 0 if the flow's source would be translated.
    pub is_masqueraded: u8,
    /// 1 more than the [counter](crate::counter::Counter) that would stop the packet, or 0.
    pub stopped: u8,
}

impl Explanation {
    /// Past an Ethernet header whose type is 0, and aligned.
    pub const OFFSET: usize = 16;
}

assert_size!(Lease = 4, Event = 72, ServiceStats = 32, Explanation = 96);
