//! The maps of layout 2, whose programs translated every flow themselves, around netfilter.

use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use proxy_common::{
    flow::{self, Leg, Mode, Phase, Role},
    net::{Address, L4Addr, Protocol, Tuple},
    node::FastPath,
    service::{BackendKey, Frontend, ServiceId, ServiceName},
    time::Instant,
};

use crate::bpf::table::Table;

pub const VERSION: u32 = 2;

/// The maps that the present layout takes over as they are.
pub const UNCHANGED: [&str; 7] = [
    "devices",
    "attachments",
    "counters",
    "nodes",
    "listeners",
    "events",
    "fragments",
];

/// Those that the migration reads or writes.
pub const READ: [&str; 12] = [
    "flows",
    "flows_lru",
    "claims",
    "claims_lru",
    "affinity",
    "services",
    "service_names",
    "frontends",
    "addresses",
    "targets",
    "settings",
    "layout",
];

const CONFIRMED: u8 = 1;
const FROM_HOST: u8 = 1 << 1;
/// The programs leave the flow to conntrack.
const INHERITED: u8 = 1 << 4;
const RELAYED: u8 = 1 << 5;
const UNWRAPPED: u8 = 1 << 7;

/// Netfilter saw such a flow under its *inner* tuple, from the client to the backend. The backend
/// saw the *outer* one, which differs if the flow was masqueraded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    backend: Address,
    outer_source: Address,
    backend_port: u16,
    outer_port: u16,
    inner_port: u16,
    mode: u8,
    /// Padding to the programs. Not 0 once a [stand-in](Maps::detour_replies) has its replies.
    has_stand_in: u8,
    /// Only their times, their sequence numbers and what they have sent are read.
    legs: [Leg; 2],
    service: ServiceId,
    opened_at: Instant,
    /// The device that routing saw the client's packets come in by.
    pub client_device: u32,
    seed: u32,
}

/// Leads from a reply's tuple to its flow's key.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    addresses: [Address; 2],
    ports: [u16; 2],
    made_at: Instant,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Affinity {
    backend: L4Addr,
    used_at: Instant,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Service {
    sets: [u32; 3],
    affinity: u32,
    algorithm: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Settings {
    epoch: u32,
    fast_path: FastPath,
    rest: [u32; 10],
}

const _: () = assert!(
    size_of::<Flow>() == 160 && size_of::<Affinity>() == 32 && size_of::<ServiceName>() == 194,
    "a type that layout 2 borrows has changed: keep its old form here"
);

impl Flow {
    pub fn is_of_a_service(&self) -> bool {
        self.service != ServiceId::NONE || self.mode & RELAYED != 0
    }

    pub fn is_from_host(&self) -> bool {
        self.mode & FROM_HOST != 0
    }

    pub fn is_left_to_conntrack(&self) -> bool {
        self.mode & INHERITED != 0
    }

    /// Whether all has been done for it, and its ports are no longer the true ones.
    pub fn has_stand_in(&self) -> bool {
        self.has_stand_in != 0
    }

    /// Its part in direct server return, if it has one.
    pub fn role(&self) -> Option<Role> {
        let relayed = (self.mode & RELAYED != 0).then_some(Role::RELAYED);
        relayed.or((self.mode & UNWRAPPED != 0).then_some(Role::DECAPSULATED))
    }

    pub fn inner(&self, key: &Tuple) -> Tuple {
        self.tuple_from(L4Addr::new(key.source, self.inner_port, key.protocol))
    }

    pub fn outer(&self, key: &Tuple) -> Tuple {
        self.tuple_from(L4Addr::new(
            self.outer_source,
            self.outer_port,
            key.protocol,
        ))
    }

    fn tuple_from(&self, source: L4Addr) -> Tuple {
        Tuple::new(
            source,
            L4Addr::new(self.backend, self.backend_port, source.protocol),
        )
    }

    /// The record that the present layout would have for it under `key`, in this role.
    pub fn converted(&self, key: &Tuple, role: Role) -> flow::Flow {
        let mut flow = flow::Flow::default();
        flow.reset(key, role, self.opened_at);
        if role != Role::PASSING {
            (flow.backend, flow.backend_port, flow.source) =
                (self.backend, self.backend_port, self.outer_source);
        }
        [flow.forward, flow.reply] = self.legs.map(
            |Leg {
                 seen_at,
                 sequence,
                 sent,
                 ..
             }| {
                // With no count of its datagrams, a flow is one that must be kept.
                Leg {
                    seen_at,
                    sequence,
                    sent,
                    packets: u8::MAX,
                    ..Leg::default()
                }
            },
        );
        flow.seed = self.seed;
        flow.mode
            .set(Mode::KEPT, flow.phase(key.protocol) != Phase::Closed);
        flow
    }
}

pub struct StickyClient {
    pub port: ServiceName,
    pub client: Address,
    pub backend: L4Addr,
    pub remaining_millis: u32,
}

pub struct Maps {
    /// The confirmed flows, and the tentative ones.
    flows: [Table<Tuple, Flow>; 2],
    claims: [Table<Tuple, Claim>; 2],
    affinity: Table<BackendKey, Affinity>,
    services: Table<ServiceId, Service>,
    names: Table<ServiceId, ServiceName>,
    frontends: Table<L4Addr, Frontend>,
    addresses: Table<Address, u8>,
    targets: Table<L4Addr, u8>,
    settings: Table<u32, Settings>,
}

impl Maps {
    pub fn open_in(folder: &Path) -> Result<Self> {
        Ok(Self {
            flows: [
                Table::open_in(folder, "flows")?,
                Table::open_in(folder, "flows_lru")?,
            ],
            claims: [
                Table::open_in(folder, "claims")?,
                Table::open_in(folder, "claims_lru")?,
            ],
            affinity: Table::open_in(folder, "affinity")?,
            services: Table::open_in(folder, "services")?,
            names: Table::open_in(folder, "service_names")?,
            frontends: Table::open_in(folder, "frontends")?,
            addresses: Table::open_in(folder, "addresses")?,
            targets: Table::open_in(folder, "targets")?,
            settings: Table::open_in(folder, "settings")?,
        })
    }

    pub fn find(&self, key: &Tuple) -> Result<Option<Flow>> {
        self.flows[0]
            .get(key)?
            .map_or_else(|| self.flows[1].get(key), |flow| Ok(Some(flow)))
    }

    /// In this order, a flow that is confirmed meanwhile cannot slip between the two maps.
    pub fn scan(&self, mut visit: impl FnMut(&Tuple, &Flow) -> Result<()>) -> Result<()> {
        self.flows
            .iter()
            .rev()
            .try_for_each(|table| table.scan(&mut visit))
    }

    pub fn count_direct_return(&self) -> Result<u32> {
        let mut count = 0;
        self.flows[0].scan(|_, flow| {
            count += u32::from(flow.role().is_some());
            Ok(())
        })?;
        Ok(count)
    }

    /// Has the old programs pass this flow's packets on untouched.
    pub fn leave_to_conntrack(&self, key: &Tuple, has_stand_in: bool) -> Result<()> {
        self.change(key, |flow| {
            flow.mode = flow.mode & (CONFIRMED | UNWRAPPED) | INHERITED;
            flow.service = ServiceId::NONE;
            if has_stand_in {
                // Each CPU remembers a reply's record for as long as that has the reply's ports.
                (flow.inner_port, flow.outer_port) = (!flow.inner_port, !flow.outer_port);
                flow.has_stand_in = 1;
            }
        })
    }

    fn change(&self, key: &Tuple, change: impl Fn(&mut Flow)) -> Result<()> {
        for table in self.flows.iter().rev() {
            if let Some(mut flow) = table.get(key)? {
                change(&mut flow);
                table.replace(key, flow)?;
            }
        }
        Ok(())
    }

    /// A bridge without netfilter would hand a reply straight to the client, past conntrack. The
    /// old programs have the node route it instead, but only for a flow that they translate. So the
    /// replies go to a stand-in: a flow to the same backend, from a frontend that nobody uses.
    pub fn detour_replies(&self, key: &Tuple, flow: &Flow) -> Result<()> {
        let mut stand_in_key = flow.inner(key);
        let reply = stand_in_key.reversed();
        stand_in_key.destination.octets = stand_in_key.destination.octets.map(|octet| !octet);
        let mut stand_in = Flow {
            mode: CONFIRMED,
            service: ServiceId::NONE,
            ..*flow
        };
        for leg in &mut stand_in.legs {
            leg.hop = Zeroable::zeroed();
        }
        self.flows[0].put(&stand_in_key, stand_in)?;
        let claim = Claim {
            addresses: [stand_in_key.source, stand_in_key.destination],
            ports: [stand_in_key.source_port, stand_in_key.destination_port],
            made_at: flow.opened_at,
        };
        self.claims[0].put(&reply, claim)?;
        self.claims[1].remove(&reply).map(drop)
    }

    /// Has the old programs take no more flows past conntrack that began in it.
    pub fn stop_promoting_flows(&self) -> Result<()> {
        match self.settings.get(&0)? {
            Some(mut settings) if settings.fast_path == FastPath::ESTABLISHED => {
                settings.fast_path = FastPath::OFF;
                self.settings.put(&0, settings)
            }
            _ => Ok(()),
        }
    }

    /// Has the old programs pass every new flow on untouched.
    pub fn stop_opening_flows(&self) -> Result<()> {
        fn clear<K: Pod, V: Pod>(table: &Table<K, V>) -> Result<()> {
            let (keys, _): (Vec<K>, Vec<V>) = table.entries()?;
            table.remove_all(&keys).1
        }
        // These stay with the old programs, which end a Service's UDP flow if its frontend has gone.
        self.scan(|key, flow| {
            let is_tied = flow.mode & RELAYED != 0 && flow.service != ServiceId::NONE;
            if is_tied && key.protocol == Protocol::UDP {
                self.change(key, |flow| flow.service = ServiceId::NONE)?;
            }
            Ok(())
        })?;
        // A ClusterIP that has lost its ports but not its role would refuse.
        clear(&self.addresses)?;
        clear(&self.frontends)?;
        clear(&self.targets)
    }

    pub fn sticky_clients(&self, now: Instant) -> Result<Vec<StickyClient>> {
        let mut clients = Vec::new();
        self.affinity.scan(|client, last| {
            if let Some(service) = self.services.get(&client.service)?
                && let Some(port) = self.names.get(&client.service)?
                && let Some(remaining_millis @ 1..) =
                    service.affinity.checked_sub(now.since(last.used_at))
            {
                clients.push(StickyClient {
                    port,
                    client: client.address,
                    backend: last.backend,
                    remaining_millis,
                });
            }
            Ok(())
        })?;
        Ok(clients)
    }
}
