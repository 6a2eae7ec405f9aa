//! Says what would become of a new flow, by the datapath's own code and maps. It changes nothing.

use proxy_common::{
    counter::Counter,
    node::{AddressRole, LOOPBACK},
    observe::Explanation,
    service::{BackendKey, ClientPolicy, EndpointState, ServiceId},
};

use crate::{
    bpf::{
        global::{global, on_stack},
        maps::{BACKEND_NODES, Find as _, SETTINGS, role_of},
    },
    context::Choice,
    lb::balance,
    packet::skb::Skb,
};

#[inline(always)]
pub fn run(skb: Skb) -> Option<()> {
    let mut explanation = Explanation::default();
    let offset = Explanation::OFFSET.try_into().ok()?;
    skb.read(offset, &mut explanation)?;
    if let Err(reason) = explain(&mut explanation) {
        explanation.stopped = reason as u8 + 1;
    }
    skb.write(offset, &explanation)
}

global!(
    /// Leaves the frontend empty for a packet that is no Service's.
    fn match_frontend(it: &mut Explanation) -> Result<(), Counter> {
        let key = on_stack(&it.key);
        it.client = balance::client_kind(&key.source, it.device);
        let mut role = role_of(&key.destination);
        if it.device == LOOPBACK && role.contains(AddressRole::HOST_NODE_PORTS) {
            role.insert(AddressRole::NODE_PORTS);
        }
        if let Some(frontend) = balance::frontend_with(role, &on_stack(&key.to())) {
            it.frontend = frontend;
            it.policy = frontend.policy(it.client);
        } else if role & (AddressRole::CLUSTER_IP | AddressRole::LOCAL) == AddressRole::CLUSTER_IP {
            return Err(Counter::UnknownPort);
        }
        Ok(())
    }
);

#[inline(always)]
fn explain(it: &mut Explanation) -> Result<(), Counter> {
    let settings = SETTINGS.get(0).ok_or(Counter::LostRace)?;
    match_frontend(it)?;
    if it.frontend.service == ServiceId::NONE {
        return Ok(());
    }
    let mut choice = Choice {
        service: it.frontend.service,
        policy: it.policy,
        chance: crate::bpf::random(),
        ..Choice::default()
    };
    balance::choose(&it.key, &mut choice)?;
    it.backend = choice.backend;
    let mut masquerades = it.policy.contains(ClientPolicy::MASQUERADE);
    if it.policy.contains(ClientPolicy::DIRECT_RETURN) {
        let key = BackendKey::new(choice.service, choice.backend.address, choice.backend.port);
        if let Some(node) = BACKEND_NODES
            .find(&key)
            .filter(|_| settings.obstacles.is_empty())
        {
            (it.relay, masquerades) = (*node, false);
        } else if balance::state_of(choice.service, &choice.backend)
            .contains(EndpointState::ON_THIS_NODE)
        {
            masquerades = false;
        }
    }
    it.is_masqueraded = (masquerades || it.backend.address == it.key.source).into();
    Ok(())
}
