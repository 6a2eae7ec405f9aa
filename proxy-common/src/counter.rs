//! What the programs and the nftables table count. A counter's number is its index in the
//! `counters` map, and never changes.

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
    /// The backend of a flow that the programs own had gone, so the flow picks again.
    1 FlowsHealed "flows_healed" Served,
    /// TC sent a packet past the stack.
    2 ShortcutTc "shortcut_tc" Served,
    /// XDP sent a packet past the stack.
    3 ShortcutXdp "shortcut_xdp" Served,
    /// The Service port has no usable endpoint on any node.
    4 NoEndpoints "no_endpoints" Refused,
    /// The ClusterIP has no such port.
    5 UnknownPort "unknown_port" Refused,
    /// Stays 0, since conntrack deals with connections that are not known.
    6 UnknownConnection "unknown_connection" Refused,
    /// A packet that the programs route is longer than its path carries.
    7 TooBig "too_big" Refused,
    /// A `Local` traffic policy applies, and the endpoints are all on other nodes.
    8 NoLocalEndpoints "no_local_endpoints" Dropped,
    /// The client is outside `loadBalancerSourceRanges`.
    9 SourceNotAllowed "source_not_allowed" Dropped,
    /// Stays 0, since a flow that finds no room takes the kernel path.
    10 FlowTableFull "flow_table_full" Dropped,
    /// No source port toward the backend was free.
    11 PortsExhausted "ports_exhausted" Dropped,
    /// A packet of a flow that the programs own has no route, or no hop left.
    12 NoRoute "no_route" Dropped,
    /// The device that leads to a relayed flow's backend has none of the Node's addresses.
    13 NoSourceAddress "no_source_address" Dropped,
    /// Stays 0, since the kernel path needs no program on a device.
    14 DeviceNotCovered "device_not_covered" Dropped,
    /// A fragment of a flow that the programs own came before its datagram's first.
    15 FragmentOutOfOrder "fragment_out_of_order" Dropped,
    /// Stays 0, since netfilter drops the redirects of the flows that it translates.
    16 IcmpRedirect "icmp_redirect" Dropped,
    /// A packet for no port of a LoadBalancer IP would have gone back to the router that sent it.
    17 RoutingLoop "routing_loop" Dropped,
    /// A map changed under the packet more often than it tries again.
    18 LostRace "lost_race" Dropped,
    /// The kernel refused to change the packet.
    19 RewriteFailed "rewrite_failed" Dropped,
    /// Stays 0, since conntrack keeps every masquerade that the CNI makes.
    20 EscapedMasquerade "escaped_masquerade" Dropped,
    /// A packet was encapsulated and sent to its backend's node, for direct server return.
    21 Relayed "relayed" Served,
    /// An encapsulated packet from a node is for no direct-return frontend, or for no backend here.
    22 BadRelay "bad_relay" Dropped,
    /// A reset far outside its connection's window, which conntrack can no longer tell.
    23 StrayReset "stray_reset" Dropped,
    /// A pod's new flow to a Service skipped netfilter, which had just passed its like.
    24 FlowsReused "flows_reused" Served,
    /// The same for a flow that came for an endpoint on this node, translated already.
    25 EndpointFlowsReused "endpoint_flows_reused" Served,
}
