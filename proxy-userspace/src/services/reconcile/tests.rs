//! The reconciler on maps that fail at random, with a packet's view checked after every write.

mod balancing;
mod limits;

use std::{cell::RefCell, collections::BTreeMap, net::IpAddr, rc::Rc};

use anyhow::ensure;
use proptest::{collection::vec, prelude::*};
use proxy_common::{
    balance::{Algorithm, MaglevPage},
    net::Protocol,
    service::{
        BackendKey, EndpointState, EndpointStatus, Range, Service as Port, ServiceName, Slot,
    },
};

use super::{
    store::{self, PortStores, Store},
    *,
};
use crate::model::{
    cluster::{Change, Listing, Progress, Update},
    peer::Peer,
    service,
    service::{Forwarding, Policy, Service},
    slice,
    slice::{Endpoint, Slice},
};

#[derive(Default)]
struct Kernel {
    frontends: BTreeMap<L4Addr, Frontend>,
    addresses: BTreeMap<Address, AddressRole>,
    targets: BTreeMap<L4Addr, Target>,
    names: BTreeMap<ServiceId, ServiceName>,
    services: BTreeMap<ServiceId, Port>,
    backends: BTreeMap<Slot, L4Addr>,
    endpoints: BTreeMap<BackendKey, EndpointStatus>,
    ranges: BTreeMap<Range, u8>,
    maglev: BTreeMap<Slot, MaglevPage>,
    loads: BTreeMap<BackendKey, i32>,
    homes: BTreeMap<BackendKey, Address>,
    nodes: BTreeMap<Address, u8>,
    /// Whether each of the next writes fails, from the last to the first.
    failures: Vec<bool>,
    /// A packet's view may be broken.
    is_damaged: bool,
}

impl Kernel {
    /// The backends that a packet for each frontend could get.
    fn view(&self) -> BTreeMap<L4Addr, (ServiceName, Vec<L4Addr>)> {
        let view = |(socket, frontend): (&L4Addr, &Frontend)| {
            let (service, port) = (frontend.service, self.services[&frontend.service]);
            let backend = |index| {
                let backend = self.backends[&Slot {
                    service,
                    generation: port.generation,
                    index,
                }];
                let member = BackendKey::new(service, backend.address, backend.port);
                assert!(self.endpoints.contains_key(&member));
                assert!(
                    port.algorithm != Algorithm::LEAST_CONNECTIONS
                        || self.loads.contains_key(&member)
                );
                backend
            };
            // A few hashes do for a sample, and reach every page.
            let sets = [
                (0, 0, port.cluster_set),
                (MaglevPage::PER_TABLE, port.cluster_set, port.local_set),
            ];
            let sets = sets
                .into_iter()
                .filter(|&(.., size)| port.algorithm == Algorithm::MAGLEV && size > 0);
            let by_table = sets.flat_map(|(first_page, first_slot, size)| {
                (0..MaglevPage::TABLE)
                    .step_by(MaglevPage::LENGTH)
                    .map(move |hash| {
                        let page = |page| {
                            self.maglev.get(&Slot {
                                service,
                                generation: port.generation,
                                index: first_page + page,
                            })
                        };
                        let place = MaglevPage::place(hash.into(), size, page).unwrap();
                        assert!(place < size);
                        first_slot + place
                    })
            });
            (
                *socket,
                (
                    self.names[&service],
                    (0..port.cluster_set + port.local_set)
                        .chain(by_table)
                        .map(backend)
                        .collect(),
                ),
            )
        };
        self.frontends.iter().map(view).collect()
    }

    /// Removes, changes and adds entries, and returns how many.
    fn damage(&mut self, dice: &mut fastrand::Rng) -> u64 {
        self.is_damaged = true;
        let mut count = 1;
        macro_rules! thin_out {
            ($($map:ident),+) => {
                $(self.$map.retain(|_, _| dice.u8(..4) > 0 || { count += 1; false });)+
            };
        }
        thin_out!(
            frontends, addresses, targets, names, services, backends, endpoints
        );
        thin_out!(ranges, maglev, loads, homes, nodes);
        self.nodes.insert(Address::default(), 1);
        if let Some(backend) = self.backends.values_mut().next() {
            backend.port += 1;
            count += 1;
        }
        if let Some(page) = self.maglev.values_mut().next() {
            page.places[0] ^= 1;
            count += 1;
        }
        count
    }

    /// All of it, but for the IDs and generations, which depend on history.
    fn contents(&self) -> String {
        let sizes = [
            self.names.len(),
            self.services.len(),
            self.backends.len(),
            self.maglev.len(),
            self.loads.len(),
        ];
        let of = |id| self.names.get(&id);
        let endpoints: BTreeSet<_> = self
            .endpoints
            .iter()
            .map(|(m, state)| (of(m.service), m.address, *state))
            .collect();
        let ranges: BTreeSet<_> = self
            .ranges
            .keys()
            .map(|r| (of(r.service), r.address, r.prefix_bits))
            .collect();
        let homes: BTreeSet<_> = (self.homes.iter())
            .map(|(m, home)| (of(m.service), m.address, home))
            .collect();
        format!(
            "{:?}",
            (
                self.view(),
                &self.addresses,
                &self.targets,
                endpoints,
                ranges,
                homes,
                &self.nodes,
                sizes
            )
        )
    }
}

type Handle = Rc<RefCell<Kernel>>;

struct Fake<K, V>(Handle, fn(&mut Kernel) -> &mut BTreeMap<K, V>);

impl<K: Copy + Ord, V: Copy> Store<K, V> for Fake<K, V> {
    fn read(&self, visit: &mut dyn FnMut(&K, &V)) -> Result<()> {
        for (key, value) in self.1(&mut self.0.borrow_mut()) {
            visit(key, value);
        }
        Ok(())
    }

    fn name(&self) -> &'static str {
        "fake"
    }

    fn put(&self, keys: &[K], values: &[V]) -> store::Progress {
        self.write_all(keys.iter().zip(values.iter().copied().map(Some)))
    }

    fn remove(&self, keys: &[K]) -> store::Progress {
        self.write_all(keys.iter().map(|key| (key, None)))
    }
}

impl<K: Copy + Ord, V: Copy> Fake<K, V> {
    fn write_all<'a>(
        &'a self,
        mut entries: impl Iterator<Item = (&'a K, Option<V>)>,
    ) -> store::Progress {
        let mut done = 0;
        let outcome =
            entries.try_for_each(|(key, value)| self.write(key, value).map(|()| done += 1));
        (done, outcome)
    }

    fn write(&self, key: &K, value: Option<V>) -> Result<()> {
        let kernel = &mut *self.0.borrow_mut();
        ensure!(kernel.failures.pop() != Some(true), "injected");
        let write = |kernel: &mut Kernel| match value {
            Some(value) => drop(self.1(kernel).insert(*key, value)),
            None => drop(self.1(kernel).remove(key)),
        };
        if kernel.is_damaged {
            write(kernel);
            return Ok(());
        }
        let (before, switches) = (
            kernel.view(),
            (kernel.frontends.clone(), kernel.services.clone()),
        );
        write(kernel);
        let is_switch = switches != (kernel.frontends.clone(), kernel.services.clone());
        assert!(
            kernel.view() == before || is_switch,
            "a list changed while it was in use"
        );
        Ok(())
    }
}

fn adopt(kernel: &Handle) -> Reconciler {
    macro_rules! fake {
        ($map:ident) => {
            Box::new(Fake(kernel.clone(), |kernel| &mut kernel.$map))
        };
    }
    let ports = PortStores {
        names: fake!(names),
        services: fake!(services),
        backends: fake!(backends),
        endpoints: fake!(endpoints),
        ranges: fake!(ranges),
        maglev: fake!(maglev),
        loads: fake!(loads),
        homes: fake!(homes),
    };
    Reconciler::adopt(Stores {
        frontends: fake!(frontends),
        addresses: fake!(addresses),
        targets: fake!(targets),
        nodes: fake!(nodes),
        ports,
    })
    .unwrap()
}

fn empty_cluster() -> Cluster {
    let mut listing = Listing::default();
    for change in [
        Change::Services(Update::Listed(BTreeMap::new())),
        Change::Node(Update::Listed(BTreeMap::new())),
        Change::ServiceCidrs(Update::Listed(BTreeMap::new())),
    ] {
        let Progress::Listing(partial) = listing.apply(change) else {
            panic!("complete before its slices were listed");
        };
        listing = partial;
    }
    match listing.apply(Change::Slices(Update::Listed(BTreeMap::new()))) {
        Progress::Complete(cluster) => cluster,
        Progress::Listing(_) => panic!("not complete with all four lists"),
    }
}

fn name(number: u8) -> Name {
    Name::new("default", &format!("s{number}"))
}

/// All Services ask for the same LoadBalancer IP, so they fight over it.
fn service(number: u8, port: u16, is_local: bool, range: u8) -> Service {
    Service {
        created: (number % 2).into(),
        cluster_ips: vec![IpAddr::from([10, 96, 0, number])],
        load_balancer_ips: vec![IpAddr::from([198, 18, 0, 1])],
        source_ranges: (0..range)
            .map(|n| IpAddr::from([203, 0, 113, n]).into())
            .collect(),
        ports: vec![service::Port {
            name: String::new(),
            protocol: if port == 53 {
                Protocol::UDP
            } else {
                Protocol::TCP
            },
            number: port,
            node_port: None,
        }],
        external_policy: if is_local {
            Policy::Local
        } else {
            Policy::Cluster
        },
        ..Service::default()
    }
}

fn slice(number: u8, hosts: &[u8]) -> Slice {
    let endpoint = |&host: &u8| Endpoint {
        ip: IpAddr::from([10, 244, 0, host]),
        conditions: EndpointState::READY,
        node: Some(if host % 2 == 0 { "" } else { "other" }.into()),
        hints: None,
        weight: 100,
    };
    let port = |protocol| slice::Port {
        name: String::new(),
        protocol,
        number: 8080,
    };
    Slice {
        trigger: None,
        misannotation: None,
        service: name(number),
        ports: [port(Protocol::TCP), port(Protocol::UDP)].into(),
        endpoints: hosts.iter().map(endpoint).collect(),
    }
}

fn other_node(host: u8) -> (Name, Peer) {
    let ips = [IpAddr::from([172, 18, 0, host])].into();
    (Name::new("", "other"), Peer { ips })
}

fn change() -> impl Strategy<Value = Change> {
    let port = prop_oneof![Just(53), Just(80), Just(81)];
    let services = (
        1..4_u8,
        proptest::option::of((port, any::<bool>(), 0..3_u8, 0..4_usize, any::<bool>())),
    )
        .prop_map(|(n, spec)| {
            let spec = spec.map(|(port, is_local, range, algorithm, is_direct)| Service {
                algorithm: Some(Algorithm::ALL[algorithm]),
                forwarding: if is_direct {
                    Forwarding::Dsr
                } else {
                    Forwarding::Nat
                },
                ..service(n, port, is_local, range)
            });
            Change::Services(Update::Changed(name(n), spec))
        });
    let slices = (1..4_u8, 1..4_u8, proptest::option::of(vec(1..7_u8, 0..5))).prop_map(
        |(n, owner, hosts)| {
            Change::Slices(Update::Changed(
                name(n),
                hosts.map(|hosts| slice(owner, &hosts)),
            ))
        },
    );
    let peers = proptest::option::of(1..3_u8)
        .prop_map(|host| Change::Peers(Update::Listed(host.map(other_node).into_iter().collect())));
    prop_oneof![3 => services, 3 => slices, 1 => peers]
}

fn sync(
    reconciler: &mut Reconciler,
    cluster: &mut Cluster,
    changes: impl IntoIterator<Item = Change>,
) -> Report {
    let mut touched = BTreeSet::new();
    for change in changes {
        cluster.apply(change, &mut touched);
    }
    reconciler.sync(cluster, touched, NodeState::default(), Instant::now())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn failures_and_restarts_end_as_a_fresh_start_does(
        steps in vec((change(), vec(prop::bool::weighted(0.15), 0..20), prop::bool::weighted(0.2)), 1..20),
    ) {
        let (kernel, mut cluster) = (Handle::default(), empty_cluster());
        let mut reconciler = adopt(&kernel);
        for (change, failures, restarts) in steps {
            if restarts {
                reconciler = adopt(&kernel);
            }
            kernel.borrow_mut().failures = failures;
            sync(&mut reconciler, &mut cluster, [change]);
        }
        kernel.borrow_mut().failures.clear();
        prop_assert!(sync(&mut reconciler, &mut cluster, []).failures.is_empty());
        reconciler.sync(&cluster, BTreeSet::new(), NodeState::default(), Instant::now() + nodes::LINGER);

        let fresh = Handle::default();
        sync(&mut adopt(&fresh), &mut cluster, []);
        prop_assert_eq!(kernel.borrow().contents(), fresh.borrow().contents());
        prop_assert_eq!(sync(&mut adopt(&kernel), &mut cluster, []).written, 0);
    }

    #[test]
    fn a_round_of_audits_undoes_any_damage(changes in vec(change(), 1..20), seed: u64) {
        let (kernel, mut cluster) = (Handle::default(), empty_cluster());
        let mut reconciler = adopt(&kernel);
        sync(&mut reconciler, &mut cluster, changes);
        let whole = kernel.borrow().contents();
        let damaged = kernel.borrow_mut().damage(&mut fastrand::Rng::with_seed(seed));
        prop_assert_eq!(reconciler.mirrors().count(), MAPS);

        let found: u64 = (0..MAPS).map(|_| reconciler.audit().unwrap().entries).sum();
        sync(&mut reconciler, &mut cluster, []);
        prop_assert_eq!((found, kernel.borrow().contents()), (damaged, whole));
        prop_assert!((0..MAPS).all(|_| reconciler.audit().unwrap().entries == 0));
    }
}

#[test]
fn one_new_endpoint_among_many_services_takes_four_writes() {
    let (kernel, mut cluster) = (Handle::default(), empty_cluster());
    let mut reconciler = adopt(&kernel);
    let with_hosts = |n, hosts| Change::Slices(Update::Changed(name(n), Some(slice(n, hosts))));
    let services = (1..20).map(|n| {
        Change::Services(Update::Changed(
            name(n),
            Some(service(n, n.into(), false, 0)),
        ))
    });
    sync(
        &mut reconciler,
        &mut cluster,
        services.chain((1..20).map(|n| with_hosts(n, &[1, 2]))),
    );

    // Its state, its place in the list, the list's length, and the socket as a target.
    assert_eq!(
        sync(&mut reconciler, &mut cluster, [with_hosts(7, &[1, 2, 3])]).written,
        4
    );
    assert_eq!(
        sync(&mut reconciler, &mut cluster, [with_hosts(7, &[3, 2, 1])]).written,
        0
    );
}

#[test]
fn a_port_that_cannot_be_written_after_a_restart_keeps_its_frontends() {
    let (kernel, mut cluster) = (Handle::default(), empty_cluster());
    let with_hosts = |hosts| Change::Slices(Update::Changed(name(1), Some(slice(1, hosts))));
    let web = Change::Services(Update::Changed(name(1), Some(service(1, 80, false, 0))));
    sync(&mut adopt(&kernel), &mut cluster, [web, with_hosts(&[1])]);
    let before = kernel.borrow().view();

    kernel.borrow_mut().failures = vec![true];
    let report = sync(&mut adopt(&kernel), &mut cluster, [with_hosts(&[1, 2])]);
    assert_eq!((report.failures.len(), kernel.borrow().view()), (1, before));
}
