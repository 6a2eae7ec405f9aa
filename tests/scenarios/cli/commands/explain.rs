//! `sluice explain` says what real packets then find.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use lab::{
    Frontend, Lab, Machine, Outcome, Protocol,
    address::{PODS, pod_subnet},
    eventually,
};
use serde_json::{Value, json};

use super::flows;
use crate::support::shell::{has, run};

/// The agent pins the program in its own time.
pub fn await_program(lab: &Lab) -> Result<()> {
    eventually("explain's program is pinned", || {
        (lab.node(0)).run("ls /sys/fs/bpf/sluice/programs/sluice_explain")
    })
    .map(drop)
}

/// Under `--fast-path=all`, waits until the programs would open this client's flows.
pub fn await_surveyed(lab: &Lab, [client, backend]: [&Machine; 2], to: SocketAddr) -> Result<()> {
    // The node learns the pods' link addresses.
    client.ask(Protocol::Udp, backend.endpoint(lab.family))?;
    await_program(lab)?;
    let question = format!("'{to}' --from {}", client.address(lab.family));
    eventually("no device is new", || {
        let told = explain(lab, &question, 0)?;
        ensure!(!told.to_string().contains("is new"), "{told:#}");
        Ok(())
    })
}

fn explain(lab: &Lab, arguments: &str, code: i32) -> Result<Value> {
    let line = format!("sluice explain {arguments} -o json");
    run(lab, &line)?.exits(code)?.json()
}

pub fn explanations_agree_with_real_flows(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    await_surveyed(lab, [&pod, &backend], web.cluster_ip())?;
    let clients: [(&Machine, _); _] = [
        (&pod, "pod"),
        (lab.node(0), "host"),
        (&lab.outside_client, "outside"),
    ];
    for (client, kind) in clients {
        let from = client.address(lab.family);
        for to in lab.frontends_for(client).map(|frontend| web.at(frontend)) {
            let told = explain(lab, &format!("'{to}' --from {from} --protocol tcp"), 0)?;
            let mut connection = client.connect(to)?;
            let answer = connection.ask()?.answer()?;
            let source = connection.local_address()?;
            let served = json!({ "backend": backend.endpoint(lab.family) });
            let expected =
                json!({ "service": "default/web", "clientKind": kind, "served": served });
            has(&told, &json!([expected]))?;
            // The host is masqueraded to the address that it has anyway.
            let is_masqueraded = answer.peer.ip() != source.ip();
            let served = &told[0]["served"];
            ensure!(kind == "host" || served["sourceNat"] == is_masqueraded);

            let (first, last) = match served["path"].as_str() {
                Some("shortcut") => ("shortcut", "shortcut"),
                Some("established" | "policy") => ("netfilter", "shortcut"),
                _ => ("netfilter", "netfilter"),
            };
            flows::is_on_path(lab, &connection, first)
                .and_then(|()| flows::await_path(lab, &mut connection, last))
                .with_context(|| format!("{client} to {to}: {served:#}"))?;
        }
    }
    lab.node(0).agent.kill()?;
    let before = lab.node(0).counter("flows_opened")?;
    let all = explain(lab, "default/web:udp", 0)?;
    let kinds = ["ClusterIP", "LoadBalancer", "ExternalIP", "NodePort"];
    has(&all, &kinds.map(|kind| json!({ "kind": kind })).into())?;
    ensure!(lab.node(0).counter("flows_opened")? == before);
    Ok(())
}

pub fn explanations_follow_affinity(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let backends = [lab.add_pod("a", 0)?, lab.add_pod("b", 0)?];
    let web = lab.service("web").with("sessionAffinity", "ClientIP");
    let vip = lab
        .publish(web.backends(&[&backends[0], &backends[1]]))?
        .cluster_ip();
    await_program(lab)?;
    let question = format!("'{vip}' --from {} --protocol tcp", pod.address(lab.family));
    has(
        &explain(lab, &question, 0)?,
        &json!([{ "served": { "byAffinity": false } }]),
    )?;

    let mut connection = pod.connect(vip)?;
    let is_first = connection.ask()?.answered_by(&backends[0]).is_ok();
    let backend = backends[usize::from(!is_first)].endpoint(lab.family);
    let expected = json!([{ "served": { "byAffinity": true, "backend": backend } }]);
    (0..10).try_for_each(|_| has(&explain(lab, &question, 0)?, &expected))
}

pub fn explanations_give_the_reason_for_each_refusal_and_exclusion(lab: &Lab) -> Result<()> {
    let (pod, outsider) = (lab.add_pod("client", 0)?, &lab.outside_client);
    let (from_pod, from_outside) = (pod.address(lab.family), outsider.address(lab.family));
    let web = (lab.service("web").exposed())
        .with("externalTrafficPolicy", "Local")
        .with("loadBalancerSourceRanges", json!([PODS.get(lab.family)]));
    let mut slice = web.slice(lab.family);
    let endpoint = |host, [ready, serving, terminating]: [bool; 3], hint: &str| {
        json!({
            "addresses": [pod_subnet(5).host(host).get(lab.family)],
            "conditions": { "ready": ready, "serving": serving, "terminating": terminating },
            "hints": { "forNodes": [{ "name": hint }] },
        })
    };
    slice["endpoints"] = json!([
        endpoint(1, [true, true, false], "node-0"),
        endpoint(2, [true, true, false], "node-5"),
        endpoint(3, [false, false, false], "node-0"),
        endpoint(4, [false, true, true], "node-0"),
    ]);
    lab.apply_object(&slice)?;
    lab.apply_object(&web.object())?;
    let empty = lab.publish(lab.service("empty"))?;
    await_program(lab)?;

    let told = explain(lab, &format!("'{}' --from {from_pod}", web.cluster_ip()), 0)?;
    let reasons = [
        None,
        Some("topology hints prefer others"),
        Some("it is not ready"),
        Some("it is terminating, and others are ready"),
    ];
    let endpoints = reasons.map(|reason| json!({ "excludedBecause": reason }));
    has(
        &told[1],
        &json!({ "protocol": "UDP", "endpoints": endpoints }),
    )?;

    let mut wrong_port = web.cluster_ip();
    wrong_port.set_port(81);
    let [node_port, balancer] =
        [Frontend::NodePort(0), Frontend::LoadBalancer].map(|it| web.at(it));
    for (client, to, outcome, reason) in [
        (&*pod, empty.cluster_ip(), "refused", "no_endpoints"),
        (&pod, wrong_port, "refused", "unknown_port"),
        (outsider, node_port, "dropped", "no_local_endpoints"),
        (outsider, balancer, "dropped", "source_not_allowed"),
    ] {
        let from = client.address(lab.family);
        let told = explain(lab, &format!("'{to}' --from {from} --protocol udp"), 1)?;
        has(&told, &json!([{ "outcome": outcome, "reason": reason }]))?;
        match outcome {
            "refused" => client.dial(Protocol::Udp, to)?.is(&Outcome::Refused)?,
            _ => client.glance(Protocol::Udp, to)?.is(&Outcome::TimedOut)?,
        }
    }
    let line = format!("sluice explain '{node_port}' --from {from_outside}");
    (run(lab, &line)?.exits(1)?).says("on another node, and the traffic policy is Local")?;
    let told = explain(lab, &format!("'{}'", outsider.endpoint(lab.family)), 1)?;
    has(&told, &json!([{ "outcome": "ignored", "service": null }]))?;

    let frontends = |question: &str| {
        let told = explain(
            lab,
            &format!("{question} --protocol udp --from {from_pod}"),
            0,
        )?;
        let all = told.as_array().into_iter().flatten();
        anyhow::Ok(all.map(|it| it["frontend"].clone()).collect::<Vec<_>>())
    };
    let all = frontends("default/web:udp")?;
    ensure!(all.len() == 4, "{all:?}");
    let by_node_port = format!("web:{}", web.node_port());
    for question in [
        "web",
        "web -n default",
        "default/web:80",
        "-s web",
        &by_node_port,
    ] {
        ensure!(frontends(question)? == all, "{question}");
    }

    let other_family = lab.family.pick("fd00::1", "10.0.0.1");
    for (arguments, complaint) in [
        ("default/nothing".to_owned(), "serves no default/nothing"),
        ("10.96.0.10".to_owned(), "give a Service as"),
        ("web -n other".to_owned(), "serves no web in namespace"),
        ("default/web:81".to_owned(), "with a port \"81\""),
        (format!("default/web --from {other_family}"), "IP family"),
        ("default/web --protocol sctp".to_owned(), "no port of that"),
    ] {
        (run(lab, &format!("sluice explain {arguments}"))?.exits(2)?).says(complaint)?;
    }
    Ok(())
}
