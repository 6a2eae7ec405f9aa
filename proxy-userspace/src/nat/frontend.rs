//! What one frontend needs in the table.
//!
//! A verdict map leads from the frontend to a chain that tells the kinds of client apart, and that
//! to one which picks a backend. Both are named after what they do, so all frontends with the same
//! policies and as many backends share them. Only source ranges, affinity, round-robin, unequal
//! weights and a backend that is passed over give a frontend chains of its own.

mod pick;

use proxy_common::{
    balance::Algorithm,
    counter::Counter,
    hint,
    net::L4Addr,
    service::{ClientPolicy, EndpointState as State, FrontendKind},
};

use super::{
    base,
    failover::Sampling,
    layout::{Map, Need, Node, Part, Shared},
    names::{Addresses, Scope},
};
use crate::{
    linux::nftables::{Field, Rule, Value, Verdict},
    model::route::Route,
};

pub(super) fn lay_out(socket: &L4Addr, route: &Route, node: &Node, part: &mut Part<'_>) {
    let scope = Scope::of(socket);
    let frontend = Frontend {
        socket,
        route,
        node,
        scope,
        key: scope.key(socket),
    };
    let mut chain = frontend.dispatch(part);
    if route.frontend.outside.contains(ClientPolicy::CHECK_SOURCE) {
        chain = frontend.guard(&chain, part);
    }
    part.contents
        .add_element(&scope.frontends(), &frontend.key, Value::Goto(&chain));
    if route.port.with(State::IN_ANY_SET).next().is_some() {
        part.contents
            .add_element(&scope.served(), &frontend.key, Value::None);
    }
    if route.frontend.kind == FrontendKind::CLUSTER_IP {
        part.address(Addresses::ClusterIps, socket.address);
    }
    if frontend.takes_hints() {
        part.share(Shared::Hints);
    }
    frontend.add_hairpins(part);
    if route.port.fails_over {
        part.share(Shared::Failover);
    }
    if frontend.returns_directly() {
        frontend.add_direct_return(part);
    }
}

struct Frontend<'a> {
    socket: &'a L4Addr,
    route: &'a Route,
    node: &'a Node,
    scope: Scope,
    key: Vec<u8>,
}

/// Where one kind of client goes.
#[derive(Clone, PartialEq)]
struct Target {
    chain: String,
    /// The same in a word or two, for the name of a chain that leads there.
    word: String,
    is_served: bool,
    is_masqueraded: bool,
}

impl Frontend<'_> {
    fn returns_directly(&self) -> bool {
        self.route
            .frontend
            .outside
            .contains(ClientPolicy::DIRECT_RETURN)
    }

    /// Whether a flow may go to the very socket that it was sent to, and so stay untranslated.
    fn may_be_own_backend(&self) -> bool {
        self.route.port.endpoints.iter().any(|(backend, state)| {
            let may_be_here = state.intersects(State::ON_THIS_NODE | State::ON_UNKNOWN_NODE);
            backend == self.socket
                || self.scope.is_node_port && backend.port == self.socket.port && may_be_here
        })
    }

    fn keeps_state(&self) -> bool {
        self.route.port.affinity > 0 || self.route.port.algorithm == Algorithm::ROUND_ROBIN
    }

    fn has_own_chains(&self) -> bool {
        let members = self.route.port.endpoints.iter().map(|(_, it)| it);
        let mut members = members
            .filter(|it| it.belongs_in(State::IN_ANY_SET))
            .peekable();
        let weight = members.peek().map(|it| it.weight);
        self.keeps_state() || members.any(|it| Some(it.weight) != weight || it.is_passed_over())
    }

    /// Programs that open flows leave some to the table once they have picked. A second pick would
    /// cost such backends most of their share.
    fn takes_hints(&self) -> bool {
        self.route.port.algorithm.needs_hint()
            || self.node.programs_open_flows && !self.keeps_state()
    }

    fn own_name(&self, job: &str) -> String {
        let L4Addr {
            address,
            port,
            protocol,
            ..
        } = self.socket;
        format!("{job}/{}/{port}/{protocol}", address.ip()).replace(':', "_")
    }

    fn rule(&self) -> Rule {
        Rule::of(self.scope.family)
    }

    /// Translates to the backend that a map has for this frontend and a hint, or a slot's number.
    fn dnat_by(&self, rule: Rule, hint: Field) -> Rule {
        let key = [self.scope.fields(), vec![hint]].concat();
        let map = match hint {
            Field::Priority => self.scope.hinted(),
            _ => self.scope.backends(),
        };
        rule.dnat_by(&key, &map)
    }

    fn guard(&self, allowed: &str, part: &mut Part<'_>) -> String {
        let name = self.own_name("sources");
        part.chain(&name, || {
            let ranges = self.route.port.source_ranges.iter();
            let allow = |&range| {
                self.rule()
                    .is_within(Field::Source, range)
                    .then(Verdict::Goto(allowed))
            };
            let refuse = Rule::new().then(Verdict::Goto(&base::refusal(Counter::SourceNotAllowed)));
            ranges.map(allow).chain([refuse]).collect()
        });
        name
    }

    /// Adds the chain that tells pods, the host and outside clients apart, and returns its name.
    fn dispatch(&self, part: &mut Part<'_>) -> String {
        let it = &self.route.frontend;
        let mut picks = [None, None];
        let [pods, host, outside] = [it.pods, it.host, it.outside].map(|policy| {
            let is_local = policy.contains(ClientPolicy::LOCAL_SET);
            let pick: &Target =
                picks[usize::from(is_local)].get_or_insert_with(|| self.pick(is_local, part));
            Target {
                is_masqueraded: policy.contains(ClientPolicy::MASQUERADE),
                ..pick.clone()
            }
        });
        let sampling = self.route.port.fails_over.then(|| {
            if self.may_be_own_backend() {
                Sampling::AtOnce
            } else {
                Sampling::AfterDnat
            }
        });
        let name = if self.has_own_chains() {
            self.own_name("clients")
        } else {
            let word = |it: &Target| {
                [
                    it.word.as_str(),
                    if it.is_masqueraded { "-snat" } else { "" },
                ]
                .concat()
            };
            let direct = if self.returns_directly() {
                "/direct"
            } else {
                ""
            };
            format!(
                "{}/{}/{}/{}{direct}{}",
                self.scope.name("clients"),
                word(&pods),
                word(&host),
                word(&outside),
                sampling.map_or("", Sampling::suffix)
            )
        };
        part.chain(&name, || {
            let mark = |rule: Rule, it: &Target| {
                let rule = if it.is_served {
                    rule.count(Counter::FlowsOpened.name())
                } else {
                    rule
                };
                let keeps_mark = it.is_served && sampling.is_some();
                rule.change_mark(
                    u32::from(!keeps_mark) * self.node.service_mark(),
                    u32::from(it.is_masqueraded) * self.node.masquerade_mark,
                )
            };
            let send = |rule, it: &Target| mark(rule, it).then(Verdict::Goto(&it.chain));
            let mut rules = sampling.map_or_else(Vec::new, |it| it.rules(self.node));
            if self.returns_directly() {
                let relayed =
                    self.rule()
                        .has_bits(Field::Priority, hint::BACKEND_MASK, hint::BACKEND_PREFIX);
                rules.push(self.dnat_by(mark(relayed, &outside), Field::Priority));
            }
            if pods != outside || pods != host {
                let matches = self.node.pod_matches(self.scope.family);
                rules.extend(matches.into_iter().map(|rule| send(rule, &pods)));
            }
            if host != outside {
                rules.push(send(Rule::new().is(Field::InputDevice, &[0; 4]), &host));
            }
            rules.push(send(Rule::new(), &outside));
            rules
        });
        name
    }

    /// A pod that is its own backend would take the packet for one of its own. A pod of another
    /// node gets here unmasqueraded only by a frontend that is not the ClusterIP.
    fn add_hairpins(&self, part: &mut Part<'_>) {
        let frontend = &self.route.frontend;
        if frontend.pods.contains(ClientPolicy::MASQUERADE) && !self.returns_directly() {
            return;
        }
        for (backend, state) in &self.route.port.endpoints {
            let may_connect = frontend.kind != FrontendKind::CLUSTER_IP
                || state.intersects(State::ON_THIS_NODE | State::ON_UNKNOWN_NODE);
            if may_connect && state.belongs_in(State::IN_ANY_SET) {
                part.address(Addresses::Hairpins, backend.address);
            }
        }
    }

    /// Another node may pick any backend that serves here, whatever this node would pick. And
    /// the programs name a relayed flow's backend when its SYN comes again.
    fn add_direct_return(&self, part: &mut Part<'_>) {
        part.share(Shared::Hints);
        part.share(Shared::DirectReturn);
        part.contents
            .add_element(&self.scope.direct(), &self.key, Value::None);
        let serving = (self.route.port.endpoints.iter()).filter(|(_, it)| it.keeps_flows());
        for (backend, state) in serving {
            let named = Need::Backend(Map::Hinted, hint::of_backend(backend), *backend);
            part.needs.push(named);
            if state.contains(State::ON_THIS_NODE) {
                part.address(Addresses::DirectBackends, backend.address);
            }
        }
    }
}
