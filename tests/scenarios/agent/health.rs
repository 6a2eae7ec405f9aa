//! What load balancers, the kubelet and a Service's owner are told.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Frontend, KubeProxyMode, Lab, Machine, Proxy, Scenario, Service, UPLINK, address::NODES,
    eventually,
};
use serde_json::{Value, json};
use ureq::http::Response;

use crate::support::operator::{
    HEALTH_PORT, await_metric, await_status, get, on_node, once, once_and_kube_proxy, restart_with,
};

/// The lab's Services take their NodePorts from the start of the range.
pub const CHECK_PORT: u16 = 32_767;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(draining_node_fails_only_healthz).only(once_and_kube_proxy),
        Scenario::new(health_check_counts_ready_local_endpoints)
            .only(once_and_kube_proxy)
            .in_one_family(),
        Scenario::new(refusal_and_taken_port_are_events)
            .only(once)
            .in_one_family(),
        Scenario::new(health_check_follows_addresses)
            .on_manifests()
            .only(once),
        // In mode nftables, only the primary addresses have NodePorts.
        Scenario::new(health_check_answers_on_a_local_route).only(|shape| {
            once_and_kube_proxy(shape) && shape.proxy != Proxy::KubeProxy(KubeProxyMode::Nftables)
        }),
        Scenario::new(stalled_clients_hold_no_port_up)
            .on_manifests()
            .only(once)
            .in_one_family(),
        Scenario::new(agent_that_cannot_program_is_unhealthy)
            .on_manifests()
            .only(once)
            .in_one_family()
            .spoils_cluster(),
    ]
}

/// Publishes a LoadBalancer whose externalTrafficPolicy is `Local`.
pub fn publish_local(lab: &Lab, backends: &[&Machine]) -> Result<Service> {
    let web = lab.service("web").exposed().backends(backends);
    let mut object = web.object();
    object["spec"]["externalTrafficPolicy"] = "Local".into();
    object["spec"]["healthCheckNodePort"] = CHECK_PORT.into();
    lab.apply_object(&web.slice(lab.family))?;
    lab.apply_object(&object)?;
    lab.settle().map(|()| web)
}

fn json_of(reply: &Response<String>) -> Result<Value> {
    let headers = reply.headers();
    ensure!(headers["Content-Type"] == "application/json", "{headers:?}");
    ensure!(
        headers["X-Content-Type-Options"] == "nosniff",
        "{headers:?}"
    );
    Ok(serde_json::from_str(reply.body())?)
}

/// Puts `"T"` in the place of every time.
fn timeless(value: Value) -> Value {
    match value {
        Value::String(time) if time.starts_with("20") && time.contains('T') => "T".into(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(name, value)| (name, timeless(value)))
            .collect(),
        other => other,
    }
}

fn draining_node_fails_only_healthz(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    publish_local(lab, &[&backend])?;
    let says = |path, status, eligible: Option<bool>| {
        let family = json!({ "lastUpdated": "T", "healthy": true });
        let mut expected = json!({
            "lastUpdated": "T",
            "currentTime": "T",
            "healthy": true,
            "status": { "IPv4": family, "IPv6": family },
        });
        if let Some(eligible) = eligible {
            expected["nodeEligible"] = eligible.into();
        }
        let body = json_of(&await_status(lab, on_node(lab, HEALTH_PORT), path, status)?)?;
        ensure!(timeless(body.clone()) == expected, "{path} says {body}");
        Ok(())
    };
    says("/healthz", 200, Some(true))?;

    let mut node = lab.node(0).object();
    node["spec"]["taints"] =
        json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }]);
    lab.apply_object(&node)?;
    says("/healthz", 503, Some(false))?;
    says("/livez", 200, None)?;
    await_status(lab, on_node(lab, CHECK_PORT), "/", 200)?;

    lab.apply_object(&lab.node(0).object())?;
    says("/healthz", 200, Some(true))
}

fn health_check_counts_ready_local_endpoints(lab: &Lab) -> Result<()> {
    let (first, second) = (lab.add_pod("first", 0)?, lab.add_pod("second", 0)?);
    let far = lab.add_pod("far", 1)?;
    let port = on_node(lab, CHECK_PORT);
    let counts = |count: u8, status| {
        let reply = await_status(lab, port, "/any/path", status)?;
        let expected = format!(
            "{{\n\t\"service\": {{\n\t\t\"namespace\": \"default\",\n\t\t\"name\": \"web\"\n\t}},\n\
             \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": true\n}}"
        );
        ensure!(*reply.body() == expected, "{reply:?}");
        let weight = &reply.headers()["X-Load-Balancing-Endpoint-Weight"];
        ensure!(*weight == count.to_string(), "{reply:?}");
        json_of(&reply).map(drop)
    };
    let web = publish_local(lab, &[&first, &second, &far])?;
    counts(2, 200)?;

    let mut slice = web.clone().backends(&[&first]).slice(lab.family);
    let mut terminate = |serving: bool| {
        slice["endpoints"][0]["conditions"] =
            json!({ "ready": false, "serving": serving, "terminating": true });
        lab.apply_object(&slice)?;
        lab.settle()?;
        counts(0, 503)
    };
    terminate(true)?;
    let node_port = web.at(Frontend::NodePort(0));
    let mut held = lab.outside_client.connect(node_port)?;
    held.ask()?.answered_by(&first)?;
    terminate(false)?;
    held.ask()?.answered_by(&first)?;

    lab.delete_object(&web.object())?;
    await_closed(lab, port)
}

fn await_closed(lab: &Lab, port: SocketAddr) -> Result<()> {
    eventually(&format!("{port} is closed"), || {
        let reply = get(lab.node(0), port, "/");
        ensure!(reply.is_err(), "{reply:?}");
        Ok(())
    })
}

/// Google Cloud's balancers probe their own address, which the node has only as a route.
fn health_check_answers_on_a_local_route(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    publish_local(lab, &[&backend])?;
    let ip = NODES.host(223).get(lab.family);
    let (node, balancer) = (lab.node(0), lab.node(1));
    let route = |verb| {
        node.ip(&format!("route {verb} local {ip} dev {UPLINK}"))?;
        balancer.ip(&format!(
            "route {verb} {ip} via {}",
            node.address(lab.family)
        ))
    };
    route("add")?;
    let answered = eventually("the probe is answered", || {
        let reply = get(balancer, SocketAddr::new(ip, CHECK_PORT), "/")?;
        ensure!(reply.status() == 200, "{reply:?}");
        Ok(())
    });
    route("delete")?;
    answered
}

fn health_check_follows_addresses(lab: &Lab) -> Result<()> {
    let narrowed = json!({ "nodePortAddresses": [NODES.get(lab.family).to_string()] });
    restart_with(lab, &narrowed, &[])?;
    let backend = lab.add_pod("backend", 0)?;
    publish_local(lab, &[&backend])?;
    let port = SocketAddr::new(NODES.host(222).get(lab.family), CHECK_PORT);
    let prefix = NODES.get(lab.family).prefix_len();
    let change = |verb| {
        lab.node(0).ip(&format!(
            "address {verb} {}/{prefix} dev {UPLINK}",
            port.ip()
        ))
    };

    change("add")?;
    await_status(lab, port, "/", 200)?;
    change("delete")?;
    eventually("the listener goes with its address", || {
        let listeners = lab.node(0).run("ss --listening --tcp --numeric")?;
        ensure!(!listeners.contains(&port.to_string()), "{listeners}");
        Ok(())
    })?;
    lab.node(0).agent.stop().map(drop)
}

fn agent_that_cannot_program_is_unhealthy(lab: &Lab) -> Result<()> {
    restart_with(lab, &json!({ "iptables": { "syncPeriod": "50ms" } }), &[])?;
    let backend = lab.add_pod("backend", 0)?;
    publish_local(lab, &[&backend])?;
    await_status(lab, on_node(lab, CHECK_PORT), "/", 200)?;

    lab.node(0)
        .run("bpftool map freeze pinned /sys/fs/bpf/sluice/maps/frontends")?;
    lab.apply_object(&lab.service("late").object())?;

    let check = json_of(&await_status(lab, on_node(lab, CHECK_PORT), "/", 503)?)?;
    ensure!(
        check["localEndpoints"] == 1 && check["serviceProxyHealthy"] == false,
        "{check}"
    );
    for path in ["/healthz", "/livez"] {
        let body = json_of(&await_status(lab, on_node(lab, HEALTH_PORT), path, 503)?)?;
        ensure!(body["healthy"] == false, "{body}");
    }
    await_metric(
        lab,
        "kubeproxy_sync_proxy_rules_service_changes_pending",
        1.0,
    )?;
    lab.node(0).agent.logs(&["ERROR", "map frontends"])
}

fn stalled_clients_hold_no_port_up(lab: &Lab) -> Result<()> {
    /// More than the agent keeps.
    const STALLED: usize = 300;

    let backend = lab.add_pod("backend", 0)?;
    publish_local(lab, &[&backend])?;
    for port in [HEALTH_PORT, CHECK_PORT].map(|port| on_node(lab, port)) {
        await_status(lab, port, "/healthz", 200)?;
        let unfinished = |rest: &str| {
            let mut stream = TcpStream::connect(port)?;
            // Less than the agent's own timeout, which must not be what ends it.
            stream.set_read_timeout(Some(Duration::from_secs(5)))?;
            stream.write_all(format!("GET /healthz HTTP/1.1\r\n{rest}").as_bytes())?;
            Ok(stream)
        };
        let client = &lab.outside_client;
        let oversized =
            client.enter(|| unfinished(&format!("Cookie: {}", "a".repeat(40 << 10))))?;
        ensure_ended(&oversized).context("an oversized request")?;

        let stalled: Vec<_> = client.enter(|| (0..STALLED).map(|_| unfinished("")).collect())?;
        let reply = get(client, port, "/healthz")?;
        ensure!(reply.status() == 200, "{reply:?}");
        ensure_ended(&stalled[0]).context("the oldest connection")?;
    }
    Ok(())
}

fn ensure_ended(mut stream: &TcpStream) -> Result<()> {
    match stream.read_to_end(&mut Vec::new()) {
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}

fn refusal_and_taken_port_are_events(lab: &Lab) -> Result<()> {
    let port = on_node(lab, CHECK_PORT);
    let squatter = lab.node(0).enter(|| Ok(TcpListener::bind(port)?))?;
    let web = publish_local(lab, &[])?;
    let mut thief = lab.service("thief").object();
    thief["spec"]["externalIPs"] = json!([web.at(Frontend::LoadBalancer).ip()]);
    lab.apply_object(&thief)?;

    await_event(lab, "thief", "AddressRefused", "Service default/web")?;
    await_event(lab, "web", "FailedToStartServiceHealthcheck", "node-0")?;
    drop(squatter);
    await_status(lab, port, "/", 503).map(drop)
}

pub fn await_event(lab: &Lab, service: &str, reason: &str, words: &str) -> Result<()> {
    let read = |path: &str| {
        let mut kubectl = std::process::Command::new("kubectl");
        kubectl.arg("--kubeconfig").arg(lab.kubeconfig()?);
        kubectl.args([
            "get",
            "--raw",
            &format!("/api/v1/namespaces/default/{path}"),
        ]);
        anyhow::Ok(serde_json::from_str::<Value>(
            &lab.node(0).output(&mut kubectl, "")?,
        )?)
    };
    let object = read(&format!("services/{service}"))?;
    let uid = object["metadata"]["uid"].as_str().context("no UID")?;
    eventually(&format!("{service} has the Event {reason}"), || {
        let events = read(&format!(
            "events?fieldSelector=involvedObject.uid={uid},reason={reason}"
        ))?;
        let message = events["items"][0]["message"].as_str().unwrap_or_default();
        ensure!(message.contains(words), "{events}");
        Ok(())
    })
}
