//! A case is a rule set, made from a seed.
//!
//! It avoids only what is undefined under kube-proxy too, which is the order of chains that have
//! one priority. So the nat table of the other iptables back end stays unused, and no nftables
//! chain has the priority of conntrack, of an iptables table, or of Sluice's nat chains (-101, -99
//! and 99).

use std::{collections::BTreeSet, net::SocketAddr};

use ipnet::IpNet;
use lab::{
    Family, Frontend, KubeProxyMode, Network, Protocol, TARGET_PORT, UPLINK,
    address::{CLUSTER_IPS, NODES, OUTSIDE_SERVERS, PODS},
    dice::{Dice, hash},
};

use crate::{
    path::{Client, NEAR_POD, Path, pod_at},
    rule::{
        Action, DETOUR_FOR_ALL, DETOUR_FOR_FAR_PODS, Hook, Iptables, Match, Place, Rule, Table,
    },
};

const MOST_RULES: usize = 8;
/// What kube-proxy marks for masquerade. CNI plugins test it.
const MASQUERADE: u32 = 0x4000;
const CONNMARK: u32 = 0x10;
/// About half of the probes' source ports are higher.
const MIDDLE_PORT: u16 = 20_000;

/// What the rules have to fit.
#[derive(Clone, Copy)]
pub struct Setting {
    pub network: Network,
    /// The back end that the CNI and kube-proxy use.
    pub iptables: Iptables,
    /// That of both proxies.
    pub mode: KubeProxyMode,
}

#[derive(Clone)]
pub struct Case {
    pub seed: usize,
    setting: Setting,
    /// The rules take their addresses and ports from this path, so that most of them match a flow.
    focus: Path,
    /// Whether the client is repeating flows on that path when the rules come.
    has_repeats: bool,
    undone: BTreeSet<String>,
}

impl Case {
    pub fn new(seed: usize, setting: Setting, paths: &[Path], has_repeats: bool) -> Self {
        let may_reuse = |it: &Path| {
            (it.client, it.frontend) == (Client::Pod, Some(Frontend::ClusterIp))
                && ["near", "far"].contains(&it.service.as_str())
        };
        let served = paths.iter().filter(|it| it.frontend.is_some());
        let served: Vec<_> = served.filter(|it| !has_repeats || may_reuse(it)).collect();
        Self {
            seed,
            setting,
            focus: served[hash((seed, "focus")) % served.len()].clone(),
            has_repeats,
            undone: BTreeSet::new(),
        }
    }

    pub fn family(&self) -> Family {
        Family::of(self.focus.to.ip())
    }

    /// Long flows are dear, so only the paths around the focus have one, and a few others.
    pub fn has_long_flow_on(&self, path: &Path) -> bool {
        // The addresses of a Service depend on which tests ran before.
        let way = format!("{:?}", path.frontend);
        (path.client, &path.service) == (self.focus.client, &self.focus.service)
            || hash((self.seed, path.client, path.protocol, &path.service, way)).is_multiple_of(30)
    }

    /// The focus, and the way straight to its backend.
    pub fn has_repeats_on(&self, path: &Path) -> bool {
        self.has_repeats
            && (path.client, &path.service) == (self.focus.client, &self.focus.service)
            && [None, self.focus.frontend].contains(&path.frontend)
    }

    /// Sluice serves 127.0.0.1 without kube-proxy's `route_localnet`. The manual says which rules
    /// can tell.
    pub fn can_tell_loopback_flows_apart(&self) -> bool {
        self.rules().iter().any(|rule| {
            if let (Hook::Output, Action::Dnat(_)) = (rule.hook, rule.action) {
                return true;
            }
            let Place::Nftables { priority } = rule.place else {
                return false;
            };
            let reads_destination =
                (rule.matches.iter()).any(|(it, _)| matches!(it, Match::Destination(_)));
            let marks = matches!(rule.action, Action::AddMark(_) | Action::SetMark(_));
            match (rule.table, rule.hook) {
                (Table::Mangle, Hook::Output) => priority > -100 && marks,
                (Table::Mangle, Hook::Prerouting) => priority > -100 && reads_destination,
                (Table::Mangle, Hook::Input) => priority < -150 && reads_destination,
                _ => false,
            }
        })
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.roll(&Dice::new(self.seed, false, &self.undone))
    }

    /// The choices that can be undone to make the case plainer, whole rules first.
    pub fn cuts(&self) -> Vec<String> {
        let dice = Dice::new(self.seed, false, &self.undone);
        self.roll(&dice);
        let mut cuts: Vec<_> = dice.made().into_iter().collect();
        cuts.sort_by_key(|name| !name.starts_with("a rule"));
        cuts
    }

    pub fn without(&self, cut: String) -> Self {
        let mut case = self.clone();
        case.undone.insert(cut);
        case
    }

    fn roll(&self, dice: &Dice) -> Vec<Rule> {
        let mut rules = Vec::new();
        let mut last_chain = None;
        // Most large rule sets leave no flow to repeat.
        let most = if self.has_repeats { 3 } else { MOST_RULES };
        for n in 0..=hash((self.seed, "rules")) % most {
            let rolls = Rolls {
                case: self,
                dice,
                n,
            };
            // Accepting matters only where another rule follows in the same chain.
            let shared = last_chain.filter(|_| rolls.one_in(3, "the last rule's chain"));
            let (table, hook, place) = *last_chain.insert(shared.unwrap_or_else(|| rolls.chain()));
            for protocol in Protocol::BOTH {
                let name = format!("a rule {n} for {protocol}");
                if dice.pick(&name, &[false, true, true, true, true, true]) {
                    rules.push(Rule {
                        table,
                        hook,
                        place,
                        protocol,
                        matches: rolls.matches(hook),
                        action: rolls.action(table, hook, place),
                    });
                }
            }
        }
        rules.extend(self.against_repeats(dice));
        rules
    }

    /// Rules for the focus, which a verdict that is reused would get round.
    fn against_repeats(&self, dice: &Dice) -> Vec<Rule> {
        let kinds = [
            vec![Match::SourcePortsFrom(MIDDLE_PORT)],
            vec![Match::OverRate],
            vec![Match::OverQuota],
            // This one ends all new flows, while the old ones go on.
            vec![],
        ];
        // One case in five has only the other rules.
        let Some(kind) = kinds.get(self.seed % 5).filter(|_| self.has_repeats) else {
            return Vec::new();
        };
        let client = self.focus.client.addresses().get(self.family());
        let own = [
            Match::Source(client.into()),
            Match::OriginalDestination(self.focus.to.ip().into()),
            Match::State("new"),
        ];
        let iptables = self.setting.iptables;
        let places = [
            Place::Nftables { priority: 20 },
            Place::Inserted(iptables),
            Place::Appended(iptables.other()),
        ];
        let place = dice.pick("the place of the rule against repeats", &places);
        let rule = |protocol| Rule {
            table: Table::Filter,
            hook: Hook::Forward,
            place,
            protocol,
            matches: own
                .iter()
                .chain(kind)
                .map(|it| (it.clone(), false))
                .collect(),
            action: Action::Reset,
        };
        Protocol::BOTH.map(rule).into()
    }
}

/// The choices of rule `n`.
struct Rolls<'a> {
    case: &'a Case,
    dice: &'a Dice<'a>,
    n: usize,
}

impl Rolls<'_> {
    fn pick<T: Clone + PartialEq>(&self, name: &str, options: &[T]) -> T {
        self.dice.pick(&format!("rule {}: {name}", self.n), options)
    }

    fn one_in(&self, odds: usize, name: &str) -> bool {
        self.dice.one_in(odds, &format!("rule {}: {name}", self.n))
    }

    fn chain(&self) -> (Table, Hook, Place) {
        use Table::{Filter, Mangle, Nat, Raw};
        let table = self.pick("table", &[Filter, Filter, Raw, Mangle, Mangle, Nat, Nat]);
        let hook = self.pick("hook", table.hooks());
        let priorities: &[i32] = match (table, hook) {
            (Filter, _) => &[10, -10, 200],
            (Raw, _) => &[-290, -310],
            (Mangle, Hook::Postrouting) => &[-140, 90, 110],
            (Mangle, _) => &[-140, -160, -110, -90, 5],
            (Nat, Hook::Postrouting) => &[110, 90],
            (Nat, _) => &[-110, -102, -98, -90],
        };
        let priority = self.pick("priority", priorities);
        let own = self.case.setting.iptables;
        let iptables = if table != Nat && self.one_in(3, "the other back end") {
            own.other()
        } else {
            own
        };
        let places = [
            Place::Nftables { priority },
            Place::Inserted(iptables),
            Place::Appended(iptables),
        ];
        // In nftables mode, kube-proxy's chains have the priorities of iptables' nat table.
        let is_undefined = table == Nat && self.case.setting.mode == KubeProxyMode::Nftables;
        let places = &places[..if is_undefined { 1 } else { places.len() }];
        (table, hook, self.pick("place", places))
    }

    fn matches(&self, hook: Hook) -> Vec<(Match, bool)> {
        let (focus, family) = (&self.case.focus, self.case.family());
        let [client, backend] =
            [focus.client.addresses(), focus.backend].map(|it| IpNet::from(it.get(family)));
        let frontend = IpNet::from(focus.to.ip());
        let [pods, nodes, services] = [PODS, NODES, CLUSTER_IPS].map(|it| it.get(family));
        let sources = [client, backend, frontend, pods, nodes];
        let destinations = [frontend, backend, client, pods, nodes, services];
        let ports = [focus.to.port(), TARGET_PORT];
        let devices: &[_] = match self.case.setting.network {
            Network::Routed => &[UPLINK, "veth", "lo"],
            Network::Bridge { .. } => &[UPLINK, "cni", "lo"],
            Network::Vxlan => &[UPLINK, "cni", "lo", "flannel"],
        };
        let on = |hooks: [Hook; 3], kind: fn(&'static str) -> Match| {
            let devices = devices.iter().filter(|_| hooks.contains(&hook));
            devices.map(|name| kind(name)).collect::<Vec<_>>()
        };
        let incoming = [Hook::Prerouting, Hook::Input, Hook::Forward];
        let outgoing = [Hook::Forward, Hook::Output, Hook::Postrouting];
        let marks = [MASQUERADE, DETOUR_FOR_ALL, DETOUR_FOR_FAR_PODS];
        let originals = [frontend, backend, services];
        let states = ["new", "established", "invalid", "untracked"];
        // Each with the odds against it.
        let kinds: [(_, _, &[Match]); _] = [
            ("source", 7, &sources.map(Match::Source)),
            ("destination", 4, &destinations.map(Match::Destination)),
            ("source port", 20, &ports.map(Match::SourcePort)),
            ("port", 6, &ports.map(Match::DestinationPort)),
            ("local", 20, &[Match::LocalDestination]),
            ("in", 7, &on(incoming, Match::InDevice)),
            ("out", 7, &on(outgoing, Match::OutDevice)),
            ("mark", 10, &marks.map(Match::Mark)),
            ("connmark", 20, &[Match::Connmark(CONNMARK)]),
            ("original", 8, &originals.map(Match::OriginalDestination)),
            ("original port", 10, &ports.map(Match::OriginalPort)),
            ("status", 8, &["dnat", "dnat", "snat"].map(Match::Status)),
            ("state", 7, &states.map(Match::State)),
        ];
        let present = kinds
            .into_iter()
            .filter(|&(name, odds, options)| !options.is_empty() && self.one_in(odds, name));
        let choose = |(name, _, options)| {
            let is_negated = self.one_in(4, &format!("not {name}"));
            (self.pick(&format!("which {name}"), options), is_negated)
        };
        present.map(choose).collect()
    }

    fn action(&self, table: Table, hook: Hook, place: Place) -> Action {
        use Action::{
            Accept, AddConnmark, AddMark, Dnat, Drop, Notrack, Redirect, Reject, Reset, SetMark,
        };
        let bit = self.pick("bit", &[DETOUR_FOR_FAR_PODS, DETOUR_FOR_ALL]);
        // This would wipe Sluice's mark before its rule has seen it, as the manual says.
        let whole = match (table, place) {
            (Table::Nat, Place::Inserted(_)) => AddMark(bit),
            _ => SetMark(bit),
        };
        let mark = self.pick("marking", &[AddMark(bit), AddMark(bit), whole]);
        let server = self.pick("server", &[OUTSIDE_SERVERS.host(2), pod_at(NEAR_POD)]);
        let dnat = Dnat(SocketAddr::new(server.get(self.case.family()), TARGET_PORT));
        let connmark = AddConnmark(CONNMARK);
        let actions: &[_] = match (table, hook) {
            (Table::Filter, _) => &[Drop, Drop, Accept, Accept, Reject, Reset],
            (Table::Raw, _) => &[Drop, Accept, Notrack, Notrack, mark],
            (Table::Mangle, _) => &[Drop, Accept, mark, mark, mark, connmark],
            (Table::Nat, Hook::Postrouting) => &[Accept, connmark],
            (Table::Nat, _) => &[dnat, dnat, Redirect, Redirect, Accept, mark, connmark],
        };
        self.pick("action", actions)
    }
}
