//! What the programs count. A counter's number is its index in the `counters` map, for good.

/// Room in the `counters` map, so that a new counter is no new layout.
pub const SLOTS: usize = 64;

/// What became of the packets that a counter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Dropped without a word.
    Dropped,
    /// Answered with a TCP reset or an ICMP error.
    Refused,
    Served,
}

macro_rules! counters {
    ($($(#[$doc:meta])+ $index:literal $variant:ident $name:literal $outcome:ident,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Counter {
            $($(#[$doc])+ $variant = $index,)+
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn from_index(index: u32) -> Option<Self> {
                match index {
                    $($index => Some(Self::$variant),)+
                    _ => None,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            pub fn outcome(self) -> Outcome {
                match self {
                    $(Self::$variant => Outcome::$outcome,)+
                }
            }
        }
    };
}

counters! {
    /// A new flow got a backend.
    0 FlowsOpened "flows_opened" Served,
    /// A flow's backend had gone, and the flow was ended to pick again.
    1 FlowsHealed "flows_healed" Served,
    /// TC sent a packet past the stack.
    2 ShortcutTc "shortcut_tc" Served,
    /// XDP sent a packet past the stack.
    3 ShortcutXdp "shortcut_xdp" Served,
    /// The Service port has no usable endpoint on any node.
    4 NoEndpoints "no_endpoints" Refused,
    /// The ClusterIP has no such port.
    5 UnknownPort "unknown_port" Refused,
    /// A packet from the middle of a connection that is not known.
    6 UnknownConnection "unknown_connection" Refused,
    /// The host sent more than the path to the backend carries.
    7 TooBig "too_big" Refused,
    /// A `Local` traffic policy applies, and the endpoints are all on other nodes.
    8 NoLocalEndpoints "no_local_endpoints" Dropped,
    /// The client is outside `loadBalancerSourceRanges`.
    9 SourceNotAllowed "source_not_allowed" Dropped,
    /// A flow was answered, but there is no room to confirm it.
    10 FlowTableFull "flow_table_full" Dropped,
    /// No source port toward the backend was free.
    11 PortsExhausted "ports_exhausted" Dropped,
    /// The host has no route to the backend, or a relayed packet none to the backend's node.
    12 NoRoute "no_route" Dropped,
    /// The node has no address of the flow's family to masquerade to.
    13 NoSourceAddress "no_source_address" Dropped,
    /// A packet for a ClusterIP came in by a device that Sluice is not attached to.
    14 DeviceNotCovered "device_not_covered" Dropped,
    /// A fragment for a Service address came before its datagram's first.
    15 FragmentOutOfOrder "fragment_out_of_order" Dropped,
    /// The stack's ICMP redirect would have named a backend to its client.
    16 IcmpRedirect "icmp_redirect" Dropped,
    /// A packet for no port of a LoadBalancer IP would have gone back to the router that sent it.
    17 RoutingLoop "routing_loop" Dropped,
    /// A map changed under the packet more often than it tries again.
    18 LostRace "lost_race" Dropped,
    /// The kernel refused to change the packet.
    19 RewriteFailed "rewrite_failed" Dropped,
    /// The CNI masquerades the connection, but has let this packet by as invalid.
    20 EscapedMasquerade "escaped_masquerade" Dropped,
    /// A packet was wrapped and sent to its backend's node, for direct server return.
    21 Relayed "relayed" Served,
    /// A wrapped packet from a node is for no direct-return frontend, or for no backend here.
    22 BadRelay "bad_relay" Dropped,
}
