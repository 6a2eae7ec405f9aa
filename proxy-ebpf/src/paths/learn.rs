//! The fast path at egress: sees what netfilter and routing have made of a packet.

use bytemuck::cast;
use proxy_common::{
    fast::{FastEntry, Standing},
    hop::{NextHop, Passage},
    net::Tuple,
    node::DeviceRole,
};

use crate::{
    bpf::{
        global::global,
        maps::{FAST, Find as _, role_of_device},
    },
    context::Context,
    fib,
    flows::{filter, tickets::Ticket},
    packet::{frame::Frame as _, headers::Ethernet, parse::Kind, skb::Skb},
};

/// Below the least path MTU that Linux accepts.
const FITS_ANY_ROUTE: u16 = 512;

global!(
    /// For a packet that came in as the ticket says, and leaves with the context's translated tuple.
    pub fn see_come_out(skb: Skb, cx: &mut Context, ticket: &Ticket) {
        cx.key = ticket.tuple;
        let Some(entry) = FAST.find_mut(&cx.key) else {
            return;
        };
        if entry.translated != cx.translated && entry.translated != Tuple::default() {
            // Conntrack has begun the flow anew, and so does the cache.
            let _ = FAST.remove(&entry.twin_key());
            let _ = FAST.remove(&cx.key);
        } else if ticket.sightings > 1 {
            entry.hop.is_ready = 0;
        } else if cx.packet.is_ordinary() && describe_hop(skb, cx, ticket) {
            adopt(cx, entry, ticket);
        } else {
            entry.stand(Standing::BARRED, cx.now);
        }
    }
);

global!(
    /// Sets the context's hop. Fails if a redirect could not do the same to the next packet.
    pub fn describe_hop(skb: Skb, cx: &mut Context, ticket: &Ticket) -> bool {
        let (packet, role) = (&cx.packet, role_of_device(skb.device()));
        let hops = ticket.hop_limit.wrapping_sub(packet.ip.hop_limit);
        if packet.kind != Kind::Transport
            || !packet.is_plain()
            || packet.fingerprint() != ticket.fingerprint
            || hops > 1
            || role.contains(DeviceRole::GUARDED_OUT)
            || role_of_device(ticket.device).contains(DeviceRole::GUARDED_IN)
            || skb.is_for_a_vlan()
            || skb.has_tunnel_key()
        {
            return false;
        }
        cx.hop = NextHop {
            from: ticket.device,
            to: skb.device(),
            mark: skb.mark(),
            priority: skb.priority(),
            // Only the stack knows every route's MTU. A longer packet is watched in its turn.
            mtu: u16::try_from(packet.wire_length)
                .unwrap_or(u16::MAX)
                .max(FITS_ANY_ROUTE),
            is_ready: 1,
            ..NextHop::default()
        };
        cx.hop.passage.set(Passage::BRIDGED, hops == 0);
        if packet.ip.offset != 0 {
            skb.with(0, |link: &mut Ethernet| {
                cx.hop.macs = cast([link.destination, link.source]);
            });
        }
        if role.contains(DeviceRole::HAS_PEER) && fib::is_on_link(skb, cx) {
            cx.hop.passage.insert(Passage::TO_PEER);
        }
        true
    }
);

global!(
    fn adopt(cx: &mut Context, entry: &mut FastEntry, ticket: &Ticket) {
        if entry.hop.to == cx.hop.to && entry.epochs.routes == ticket.epochs.routes {
            cx.hop.mtu = cx.hop.mtu.max(entry.hop.mtu);
        }
        (entry.translated, entry.received_by) = (cx.translated, ticket.received_by);
        fib::publish(&cx.hop, &mut entry.hop);
        (entry.checked_at, entry.epochs, entry.misses) = (cx.now, ticket.epochs, 0);
        (entry.rules, entry.is_summoned) = (ticket.issued.rules, 0);
        summon_twin(cx, entry.leads != 0);
    }
);

global!(
    /// Has the other direction ask netfilter with its next packet.
    fn summon_twin(cx: &mut Context, leads: bool) {
        let key = cx.translated.reversed();
        if let Some(twin) = FAST.find_mut(&key) {
            twin.is_summoned |= u8::from(leads);
        } else {
            cx.entry.reset(&key, cx.now);
            cx.entry.translated = cx.key.reversed();
            filter::add_entry(&key, &cx.entry);
        }
    }
);
