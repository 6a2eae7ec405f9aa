//! Matches a packet to a frontend, and picks a backend for it.

use aya_ebpf::{bindings::BPF_ANY, helpers::bpf_get_prandom_u32};
use proxy_common::{
    counter::Counter,
    net::{Socket, Tuple},
    node::AddressRole,
    service::{Affinity, EndpointState, Frontend, Member, Service, ServiceId, Slot, Treatment},
};

use crate::{
    context::Context,
    maps::{AFFINITY, BACKENDS, ENDPOINTS, FRONTENDS, Find as _, SERVICES, is_in_range, role_of},
};

pub fn random() -> u32 {
    // SAFETY: The helper takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

/// The frontend at `socket`. One with an address of its own beats a NodePort.
#[inline(never)]
pub fn frontend(socket: &Socket, for_host: bool) -> Option<&'static Frontend> {
    FRONTENDS.find(socket).or_else(|| {
        let role = role_of(&socket.address);
        let has_node_ports = role.contains(AddressRole::NODE_PORTS)
            || for_host && role.contains(AddressRole::HOST_NODE_PORTS);
        if !has_node_ports {
            return None;
        }
        let any_address = socket.address.unspecified();
        FRONTENDS.find(&Socket::new(any_address, socket.port, socket.protocol))
    })
}

#[inline(always)]
pub fn state_of(service: ServiceId, backend: &Socket) -> EndpointState {
    let member = Member::new(service, backend.address, backend.port);
    ENDPOINTS.find(&member).copied().unwrap_or_default()
}

/// Sets the draft's backend, for the client of the context's key.
#[inline(never)]
pub fn choose(cx: &mut Context, id: ServiceId, treatment: Treatment) -> Result<(), Counter> {
    if treatment.contains(Treatment::CHECK_SOURCE) && !is_in_range(id, &cx.key.source) {
        return Err(Counter::SourceNotAllowed);
    }
    // The agent may switch lists and free the old one between the two lookups.
    for _ in 0..3 {
        let service = *SERVICES.find(&id).ok_or(Counter::NoEndpoints)?;
        let Some(index) = service.pick(treatment, random()) else {
            return Err(match service.cluster_set {
                0 => Counter::NoEndpoints,
                _ => Counter::NoLocalEndpoints,
            });
        };
        let slot = Slot {
            service: id,
            generation: service.generation,
            index,
        };
        if let Some(backend) = BACKENDS.find(&slot) {
            cx.draft.backend = backend.address;
            cx.draft.backend_port = backend.port;
            if service.affinity != 0 {
                stick(cx, id, &service, treatment);
            }
            return Ok(());
        }
    }
    Err(Counter::LostRace)
}

/// Prefers the client's last backend while that is recent and eligible, and restarts its time.
#[inline(never)]
fn stick(cx: &mut Context, id: ServiceId, service: &Service, treatment: Treatment) {
    let key: &Tuple = &cx.key;
    let client = Member::new(id, key.source, 0);
    if let Some(last) = AFFINITY.find(&client)
        && cx.now.since(last.used_at) < service.affinity
        && state_of(id, &last.backend).is_eligible(treatment)
    {
        cx.draft.backend = last.backend.address;
        cx.draft.backend_port = last.backend.port;
    }
    let affinity = Affinity {
        backend: cx.draft.backend(key),
        used_at: cx.now,
        padding: 0,
    };
    let _ = AFFINITY.insert(client, affinity, BPF_ANY.into());
}
