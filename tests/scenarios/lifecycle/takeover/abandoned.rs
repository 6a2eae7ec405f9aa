//! The agent has gone without a cleanup, and kube-proxy is started on what it left.

use std::time::Duration;

use anyhow::{Context as _, Result};
use lab::{Family, Frontend, Lab, Machine, Protocol, Proxy, Scenario, Service, Shape, within};

use super::{held::Pair, settle, take_over};
use crate::support::kube_proxy::Mode;

pub fn scenarios() -> [Scenario; 2] {
    [
        Scenario::new(iptables_mode_wins_where_the_agent_has_gone)
            .only(Shape::is_each_fast_path)
            .everyday_on(|shape| shape.proxy == Proxy::SLUICE_ALL),
        Scenario::new(nftables_mode_wins_where_the_agent_has_gone)
            .only(Shape::is_each_fast_path)
            .everyday_on(|shape| shape.proxy == Proxy::SLUICE),
    ]
}

fn iptables_mode_wins_where_the_agent_has_gone(lab: &Lab) -> Result<()> {
    kube_proxy_wins(lab, Mode::Iptables)
}

fn nftables_mode_wins_where_the_agent_has_gone(lab: &Lab) -> Result<()> {
    kube_proxy_wins(lab, Mode::Nftables)
}

fn kube_proxy_wins(lab: &Lab, mode: Mode) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let service = |name| lab.service(name).dual_stack().exposed();
    let direct = service("direct").annotated("sluice/forwarding", "dsr");
    let services = [
        service("moved").backends(&[&old]),
        direct.backends(&[&old]),
        service("refused"),
    ];
    services.iter().try_for_each(|it| lab.apply(it))?;
    settle(lab)?;
    let mut held = Pair::open(&pod, services[0].cluster_ip())?;

    node.agent.kill()?;
    let services = services.map(|it| it.backends(&[&new]));
    services.iter().try_for_each(|it| lab.apply(it))?;
    node.reaches(services[0].cluster_ip(), &old)?;
    node.agent.start_as(&mut mode.command(lab, "kube-proxy")?)?;
    within(Duration::from_secs(15), "kube-proxy wins", || {
        let clients: [&Machine; _] = [&pod, node, &lab.outside_client];
        let is_won = |client, service| all_lead_to(lab, client, service, &new);
        let is_won_for = |client| services.iter().try_for_each(|it| is_won(client, it));
        clients.into_iter().try_for_each(is_won_for)
    })?;
    held.tcp_goes_on()?;

    node.agent.stop()?;
    take_over(lab)
}

fn all_lead_to(lab: &Lab, client: &Machine, service: &Service, backend: &Machine) -> Result<()> {
    let frontends = lab.frontends_for(client);
    for frontend in frontends.filter(|&it| it != Frontend::NodePort(1)) {
        for to in Family::BOTH.map(|family| service.at_in(frontend, family)) {
            for protocol in Protocol::BOTH {
                let answer = client.dial(protocol, to)?.answered_by(backend);
                answer.with_context(|| format!("{client} → {protocol} {to}"))?;
            }
        }
    }
    Ok(())
}
