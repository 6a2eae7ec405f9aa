//! Which path a new flow would take. This follows the programs' conditions, as far as the maps and
//! the routes show them.

use std::collections::BTreeMap;

use anyhow::Result;
use proxy_common::{
    balance::Algorithm,
    net::{Address, Protocol},
    node::{AddressRole, Device, DeviceRole, FastPath, FastPathBlockers, LOOPBACK, Settings},
    observe::Explanation,
    service::{BackendKey, ClientKind, ClientPolicy, EndpointState, FrontendKind},
};

use crate::{
    bpf::{self, maps::Maps},
    linux::route,
};

/// The path's name, and a sentence about it.
pub fn of(maps: &Maps, it: &Explanation) -> Result<(&'static str, String)> {
    let stays = |reason: &str| Ok(("netfilter", format!("the kernel path: {reason}")));
    let settings = maps.settings()?;
    let role = maps.addresses.get(&it.backend.address)?.unwrap_or_default();
    if it.device == LOOPBACK {
        return stays("the host's own flows stay there");
    }
    let Some(entrance) = Crossing::at(maps, it.device)? else {
        return stays("the client's device has no program");
    };
    if it.relay != Address::default() {
        let node = it.relay.ip();
        let detail = format!("relayed to node {node}, which answers the client directly");
        return Ok(("relayed", detail));
    }
    if settings.fast_path == FastPath::OFF {
        return stays("the fast path is off");
    } else if settings.obstacles.contains(FastPathBlockers::IPSEC) {
        return stays("the node has IPsec policies");
    } else if role.contains(AddressRole::LOCAL) {
        return stays("the backend is on the host");
    } else if it.key.protocol == Protocol::SCTP {
        return stays("conntrack must see all of SCTP");
    }
    let Some(route) = route::to(it.backend.address.ip())? else {
        return stays("the host's main routes do not lead to the backend");
    };
    let Some(exit) = Crossing::at(maps, route.device)? else {
        return stays("the backend's device has no program");
    };
    for (whose, crossing) in [("client", &entrance), ("backend", &exit)] {
        if let Some(guard) = &crossing.guard {
            return stays(&format!("the {whose}'s device has {guard}"));
        }
    }
    let later = "the kernel path, and the fast path if the flow lasts and netfilter only does NAT";
    if !settings.fast_path.opens_flows() {
        return Ok(("established", later.to_owned()));
    }
    Ok(
        match why_not_owned(maps, it, &settings, [&entrance, &exit])? {
            Some(reason) => (
                "established",
                format!("{later}; it starts there because {reason}"),
            ),
            None if settings.fast_path == FastPath::POLICY => (
                "policy",
                "the fast path from its first packet, if netfilter has passed its like within the \
                 last second, and otherwise once it lasts"
                    .to_owned(),
            ),
            None => (
                "shortcut",
                "the fast path, from its first packet if the next hop's link address is known"
                    .to_owned(),
            ),
        },
    )
}

/// Why the programs would not open the flow by themselves.
fn why_not_owned(
    maps: &Maps,
    it: &Explanation,
    settings: &Settings,
    [entrance, exit]: [&Crossing; 2],
) -> Result<Option<&'static str>> {
    let (id, is_masqueraded) = (it.frontend.service, it.is_masqueraded != 0);
    let service = maps.services.get(&id)?.unwrap_or_default();
    let member = BackendKey::new(id, it.backend.address, it.backend.port);
    let state = maps.endpoints.get(&member)?.unwrap_or_default();
    let destination_role = maps.addresses.get(&it.key.destination)?.unwrap_or_default();
    let (now, reuses) = (bpf::now()?, settings.fast_path == FastPath::POLICY);
    let is_pods = it.client == ClientKind::POD
        || it.frontend.kind == FrontendKind::CLUSTER_IP && it.frontend.pods == it.frontend.outside;
    Ok(Some(if !settings.lease.is_held(now) {
        "the agent is down"
    } else if reuses && !is_pods {
        "its client is no pod"
    } else if reuses && is_masqueraded {
        "it is masqueraded"
    } else if reuses && !settings.clearance.is_held(now) {
        "the firewall's rules are not cleared for reuse, as `sluice status` says"
    } else if service.affinity > 0 || service.algorithm == Algorithm::ROUND_ROBIN {
        "the nftables table keeps affinity and round-robin's turns"
    } else if it.policy.contains(ClientPolicy::DIRECT_RETURN) {
        "the Service has direct server return"
    } else if destination_role.contains(AddressRole::CLUSTER_IP | AddressRole::LOCAL) {
        "the node has the ClusterIP on a device"
    } else if !entrance.is_surveyed || !exit.is_surveyed {
        "a device on its way is new"
    } else if !is_masqueraded && !state.contains(EndpointState::ON_POD_NETWORK) {
        "it may need the CNI's masquerade"
    } else if is_masqueraded && (1..settings.source_ports.first).contains(&it.key.source_port) {
        "its source port is privileged"
    } else if is_masqueraded && exit.has_many_sources {
        "the backend's device has several addresses to masquerade to"
    } else {
        return Ok(None);
    }))
}

/// A device with programs on a flow's way. A bridge stands for the best of its ports.
struct Crossing {
    guard: Option<String>,
    is_surveyed: bool,
    has_many_sources: bool,
}

impl Crossing {
    fn at(maps: &Maps, wanted: u32) -> Result<Option<Self>> {
        let mut devices: BTreeMap<u32, Device> = maps.devices.entries()?;
        devices.retain(|&index, device| index == wanted || device.routed_as == wanted);
        let mut crossings = Vec::new();
        for (index, device) in devices {
            if let Some(attachment) = maps
                .attachments
                .get(&index)?
                .filter(|it| !it.hooks.is_empty())
            {
                let is_guarded = device
                    .role
                    .intersects(DeviceRole::GUARDED_IN | DeviceRole::GUARDED_OUT);
                crossings.push(Self {
                    guard: is_guarded.then(|| attachment.guard.as_str().to_owned()),
                    is_surveyed: maps.surveyed.get(&index)?.is_some(),
                    has_many_sources: device.role.contains(DeviceRole::MANY_SOURCES),
                });
            }
        }
        Ok(crossings
            .into_iter()
            .min_by_key(|it| (it.guard.is_some(), !it.is_surveyed)))
    }
}
