//! Matches a packet to a frontend, and picks its backend. `explain` runs this code too, so it uses
//! no context and changes nothing.

use proxy_common::{
    balance::mix,
    counter::Counter,
    net::{Address, L4Addr, Tuple},
    node::{AddressRole, DeviceRole, LOOPBACK},
    service::{BackendKey, ClientKind, ClientPolicy, EndpointStatus, Frontend, ServiceId},
    time::Instant,
};

use crate::{
    bpf::maps::{ENDPOINTS, FRONTENDS, Find as _, is_in_range, role_of, role_of_device},
    context::Choice,
    lb::algorithms,
    packet::parse::Packet,
};

/// The frontend at `socket`, whose address has `role`. One with an address of its own beats a
/// NodePort.
#[inline(always)]
pub fn frontend_with(role: AddressRole, socket: &L4Addr) -> Option<Frontend> {
    let addressed = role
        .intersects(AddressRole::OF_SERVICES)
        .then(|| FRONTENDS.find(socket));
    let node_port = || {
        let any_address = L4Addr::new(socket.address.unspecified(), socket.port, socket.protocol);
        role.contains(AddressRole::NODE_PORTS)
            .then(|| FRONTENDS.find(&any_address))?
    };
    addressed.flatten().or_else(node_port).copied()
}

#[inline(always)]
pub fn frontend(socket: &L4Addr) -> Option<Frontend> {
    frontend_with(role_of(&socket.address), socket)
}

/// Of a packet that comes in by `device`, or by [`LOOPBACK`] from the host.
#[inline(always)]
pub fn client_kind(source: &Address, device: u32) -> ClientKind {
    if is_in_range(ServiceId::NONE, source)
        || role_of_device(device).contains(DeviceRole::FACES_PODS)
    {
        ClientKind::POD
    } else if device == LOOPBACK {
        ClientKind::HOST
    } else {
        ClientKind::OUTSIDE
    }
}

#[inline(always)]
pub fn state_of(service: ServiceId, backend: &L4Addr) -> EndpointStatus {
    let key = BackendKey::new(service, backend.address, backend.port);
    ENDPOINTS.find(&key).copied().unwrap_or_default()
}

/// A chance that is the same for one packet in XDP and in TC. If TC picked anew where XDP gives
/// up, the backends that XDP can reach would get more than their share.
#[inline(always)]
pub fn chance_of(packet: &Packet, now: Instant) -> u32 {
    let moment = u64::from(packet.segment.sequence) << 32 | u64::from(now.millis >> 10);
    (mix(packet.tuple.digest() ^ moment) >> 32) as u32
}

/// Answers a choice whose Service, policy and chance are set.
#[inline(always)]
pub fn choose(key: &Tuple, choice: &mut Choice) -> Result<(), Counter> {
    if choice.policy.contains(ClientPolicy::CHECK_SOURCE)
        && !is_in_range(choice.service, &key.source)
    {
        return Err(Counter::SourceNotAllowed);
    }
    // The agent may switch lists and free the old one between two lookups.
    match algorithms::pick(key, choice) {
        Err(Counter::LostRace) => algorithms::pick(key, choice),
        picked => picked,
    }
}
