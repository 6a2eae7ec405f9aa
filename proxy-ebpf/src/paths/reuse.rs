//! `--fast-path=policy` at ingress: opens a pod's flow by the [verdict](proxy_common::verdict) on
//! an earlier flow to the same backend, or sends it through netfilter as a trial.

use proxy_common::{
    counter::Counter,
    flow::Role,
    net::Protocol,
    node::{DeviceRole, FastPath},
    segment::Control,
    service::{ClientKind, ClientPolicy, FrontendKind, ServiceId, Target},
    verdict::{Pace, STAMP_MASK},
};

use crate::{
    bpf::{
        self,
        global::global,
        maps::{Find as _, SERVICES, TARGETS, count, role_of_device},
    },
    context::{Context, Trial},
    flows::{self, verdicts},
    lb::balance,
    packet::{parse::Kind, skb::Skb},
    paths::owned,
};

/// Returns whether the packet may be the answer to a trial, which the egress program then sees.
#[inline(always)]
pub fn note_answer(cx: &mut Context) -> bool {
    let packet = &cx.packet;
    let may_answer = packet.tuple.protocol == Protocol::UDP
        || packet.segment.control == Control::SYN | Control::ACK;
    if may_answer && packet.kind == Kind::Transport && verdicts::take_awaited(&packet.tuple) {
        (cx.trial, cx.needs_ticket) = (Trial::Answer, true);
    }
    cx.trial == Trial::Answer
}

global!(
    /// For a packet that may open a flow. Returns whether the context's choice names a backend. If
    /// so, the flow either may be owned by the context's verdict, or is on trial.
    pub fn choose(skb: Skb, cx: &mut Context) -> bool {
        cx.key = cx.packet.tuple;
        // A priority that came with the packet could pass for a stamp.
        if !may_reuse(cx) || skb.priority() & STAMP_MASK != 0 || !owned::may_open(cx) {
            return false;
        }
        let earlier = verdicts::count_flow(cx);
        if earlier == 0 || !pick(cx, earlier) {
            return false;
        }
        cx.pair.set(skb.device(), &cx.key, &cx.choice.backend);
        cx.choice.may_be_owned = copy_verdict(cx);
        if cx.choice.may_be_owned {
            return true;
        }
        let is_tried = is_from_a_pod(skb, cx);
        if is_tried {
            (cx.trial, cx.needs_ticket) = (Trial::FirstPacket, true);
        }
        is_tried
    }
);

#[inline(always)]
fn may_reuse(cx: &Context) -> bool {
    !cx.was_encapsulated
        && (cx.settings.clearance.is_held(cx.now) || cx.settings.fast_path == FastPath::ALL)
        && cx.key.source_port > cx.settings.clearance.highest_named_port
        && (cx.key.protocol == Protocol::TCP || !flows::fragments::come_out_of_order(cx.now))
}

global!(
    /// Picks as for a pod. A flow that is for an endpoint on this node has its backend already.
    fn pick(cx: &mut Context, earlier: u32) -> bool {
        let (to, choice) = (cx.key.to(), &mut cx.choice);
        let role = cx.role;
        let frontend = (!role.is_empty()).then(|| balance::frontend_with(role, &to));
        let Some(frontend) = frontend.flatten() else {
            (choice.service, choice.backend, choice.fails_over) = (ServiceId::NONE, to, false);
            (choice.is_counted, choice.is_for_pods_alone) = (false, false);
            let target = TARGETS.find(&to);
            return role.is_empty() && target.is_some_and(|it| it.contains(Target::ON_THIS_NODE));
        };
        (cx.service, choice.service) = (frontend.service, frontend.service);
        (choice.policy, choice.chance) = (frontend.pods, bpf::random());
        choice.is_for_pods_alone =
            frontend.kind == FrontendKind::CLUSTER_IP && frontend.pods == frontend.outside;
        let is_worth_it = SERVICES.find(&cx.service).is_some_and(|service| {
            owned::can_serve(service, role) && Pace::is_brisk(earlier, service.set(choice.policy).1)
        });
        is_worth_it
            && !(choice.policy).intersects(ClientPolicy::MASQUERADE | ClientPolicy::DIRECT_RETURN)
            && balance::choose(&cx.key, choice).is_ok()
    }
);

global!(
    /// Makes the pair's verdict the context's, if it has one that may be reused.
    fn copy_verdict(cx: &mut Context) -> bool {
        let Some(verdict) = verdicts::find(cx) else {
            return false;
        };
        cx.verdict = *verdict;
        cx.verdict.may_be_reused(cx.now, &cx.settings)
            && bpf::read_last(&verdict.check) == cx.pair.digest()
    }
);

global!(
    /// A node that is not told the pods' ranges still knows that a ClusterIP is for its own pods.
    fn is_from_a_pod(skb: Skb, cx: &mut Context) -> bool {
        balance::client_kind(&cx.key.source, skb.device()) == ClientKind::POD
            || cx.choice.is_for_pods_alone
                && role_of_device(skb.device()).contains(DeviceRole::HAS_PEER)
    }
);

global!(
    /// Opens a flow by the context's verdict. Returns whether it has a record now.
    pub fn open(cx: &mut Context) -> bool {
        flows::draft_as_chosen(cx, Role::OWNED);
        (cx.draft.forward.hop, cx.draft.reply.hop) = (cx.verdict.forward, cx.verdict.reply);
        let is_open = cx.packet.fits(&cx.verdict.forward) && owned::file_young(cx);
        if is_open {
            count(match cx.choice.service {
                ServiceId::NONE => Counter::EndpointFlowsReused,
                _ => Counter::FlowsReused,
            });
        }
        is_open
    }
);
