//! A tag that one program leaves on a packet for the next program that sees it.
//!
//! It is kept in `tc_index`, which survives the stack and which netfilter cannot see. So it costs
//! the node no firewall mark.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    pub const NONE: Self = Self(0);
    /// The egress program has nothing left to do.
    pub const DONE: Self = Self(0x7ffc);
    /// Unless netfilter translates the packet, it goes back to the router that sent it.
    pub const LOOPING: Self = Self(0x7ffd);
    /// A copy on its way to the ingress program, which is to show it to netfilter.
    pub const PROBE: Self = Self(0x7ffe);
    /// A copy on its way there, which is to become a state update for the flow's first node.
    pub const STATE_UPDATE: Self = Self(0x7fff);

    const TICKET: u32 = 0x8000;
    const OF_PROBE: u32 = 0x4000;

    /// The tag of a packet that the ingress program has noted under `number`.
    pub fn ticket(number: u32, is_probe: bool) -> Self {
        Self(Self::TICKET | (u32::from(is_probe) * Self::OF_PROBE) | (number % Self::OF_PROBE))
    }

    /// Lower values are other filters' own.
    pub fn is_ours(self) -> bool {
        self.0 >= Self::DONE.0
    }

    pub fn is_ticket(self) -> bool {
        self.0 & Self::TICKET != 0
    }

    /// A probe must go no further than the egress program.
    pub fn is_ticket_of_probe(self) -> bool {
        self.is_ticket() && self.0 & Self::OF_PROBE != 0
    }
}

crate::bpf::global::scalar!(Tag, |tag| tag.0, |wire| Self(wire));
