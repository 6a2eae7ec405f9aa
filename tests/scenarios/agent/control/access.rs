//! How the agent finds the API server, and that it never needs itself for that.

use std::{fs, path::Path, process::Command};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab, Outcome, Protocol, Scenario, Service,
    address::{API_SERVER, CLUSTER_IPS},
    eventually, scratch, sluice_binary,
};
use serde_json::{Value, json};
use ureq::http::Method;

use crate::support::{
    operator::{config_with, restart_with},
    relay::Relay,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(master_is_reached_with_the_service_account),
        Scenario::new(api_server_is_reached_through_a_proxy),
        Scenario::new(dead_api_addresses_are_passed_over).widened(),
        Scenario::new(no_service_can_cut_the_agent_off).widened(),
        Scenario::new(cluster_ip_is_refused_as_the_api_address),
    ]
}

fn follows_a_change(lab: &Lab, name: &str) -> Result<()> {
    lab.publish(lab.service(name)).map(drop)
}

fn kubeconfig(lab: &Lab) -> Result<Value> {
    Ok(fs::read_to_string(lab.kubeconfig()?)?.parse()?)
}

fn master_is_reached_with_the_service_account(lab: &Lab) -> Result<()> {
    // The lab has a /run of its own, which /var/run leads to.
    let (folder, file) = (
        Path::new("/run/secrets/kubernetes.io/serviceaccount"),
        kubeconfig(lab)?,
    );
    let text = |pointer| {
        file.pointer(pointer)
            .and_then(Value::as_str)
            .context(pointer)
    };
    fs::create_dir_all(folder)?;
    fs::copy(
        text("/clusters/0/cluster/certificate-authority")?,
        folder.join("ca.crt"),
    )?;
    fs::write(folder.join("token"), text("/users/0/user/token")?)?;
    fs::write(folder.join("namespace"), "kube-system")?;

    let master = format!("--master={API_SERVER}:6443");
    restart_with(lab, &json!({ "clientConnection": {} }), &[&master])?;
    follows_a_change(lab, "web")?;
    lab.node(0).agent.stop()?;
    Ok(fs::remove_dir_all(folder)?)
}

fn api_server_is_reached_through_a_proxy(lab: &Lab) -> Result<()> {
    let (agent, proxy) = (&lab.node(0).agent, Relay::start_as_proxy()?);
    let url = proxy.url().replace("https://", "http://user:secret@");
    let variable = format!("HTTPS_PROXY={url}");
    let exception = format!("no_proxy=example.com,{API_SERVER}/24");
    let mut file = kubeconfig(lab)?;
    file["clusters"][0]["cluster"]["proxy-url"] = url.into();
    let path = scratch("access")?.join("kubeconfig");
    fs::write(&path, file.to_string())?;
    let in_file = config_with(lab, &json!({ "clientConnection": { "kubeconfig": path } }))?;

    let cases: [(&str, &[&str], &[&str], bool); 3] = [
        ("variable", &[&variable], &[], true),
        ("exception", &[&variable, &exception], &[], false),
        ("kubeconfig", &[&exception], &[&in_file], true),
    ];
    agent.stop()?;
    for (case, variables, flags, is_proxied) in cases {
        agent.start_in(variables, flags)?;
        follows_a_change(lab, case)?;
        agent.stop()?;
        let tunnels = proxy.take_tunnels();
        let is_right = |head: &String| {
            head.starts_with(&format!("CONNECT {API_SERVER}:6443 "))
                && head.contains("Basic dXNlcjpzZWNyZXQ=")
        };
        ensure!(
            tunnels.is_empty() != is_proxied && tunnels.iter().all(is_right),
            "{case}: {tunnels:?}"
        );
    }
    ensure!(!agent.log().contains("secret@"), "the password is logged");
    Ok(())
}

fn dead_api_addresses_are_passed_over(lab: &Lab) -> Result<()> {
    let [mute, refusing, good] = [Relay::start()?, Relay::start()?, Relay::start()?];
    mute.stall_after(0);
    refusing.refuse();
    let masters = format!("{},{},{}", mute.flag(), refusing.url(), good.url());
    restart_with(lab, &json!({}), &[&masters])?;
    follows_a_change(lab, "first")?;

    mute.recover();
    good.refuse();
    follows_a_change(lab, "second")?;
    lab.node(0).agent.stop().map(drop)
}

fn no_service_can_cut_the_agent_off(lab: &Lab) -> Result<()> {
    const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
    let (server, relay, client) = (
        lab.api_server()?,
        Relay::start()?,
        lab.add_pod("client", 0)?,
    );
    restart_with(lab, &json!({}), &[&relay.flag()])?;

    let port = relay.url().rsplit(':').next().context("no port")?.parse()?;
    let thief = Service::new("thief", Family::V4)
        .on_port(port)
        .balanced_by(json!({ "ip": API_SERVER }));
    lab.apply(&thief)?;
    lab.node(0).agent.logs(&["thief", "the API server's"])?;

    let own_service = (CLUSTER_IPS.host(1).v4, 443).into();
    let mut whole = server.get(SLICE)?;
    whole["metadata"]["resourceVersion"].take();
    let mut empty = whole.clone();
    empty["endpoints"] = json!([]);
    // The server mends its slice every ten seconds.
    eventually("the API server's own Service is refused", || {
        server.request(Method::PUT, SLICE, &empty.to_string())?;
        client
            .glance(Protocol::Tcp, own_service)?
            .is(&Outcome::Refused)
    })?;
    relay.refuse();
    server.request(Method::PUT, SLICE, &whole.to_string())?;
    relay.recover();
    follows_a_change(lab, "web")?;
    client.connect(own_service)?;
    lab.node(0).agent.stop().map(drop)
}

/// The last agent's maps lead this one to the server, as kube-proxy's rules would.
fn cluster_ip_is_refused_as_the_api_address(lab: &Lab) -> Result<()> {
    let (node, mut file) = (lab.node(0), kubeconfig(lab)?);
    file["clusters"][0]["cluster"]["server"] = format!("https://{}", CLUSTER_IPS.host(1).v4).into();
    file["clusters"][0]["cluster"]["tls-server-name"] = API_SERVER.to_string().into();
    let path = scratch("access")?.join("kubeconfig");
    fs::write(&path, file.to_string())?;

    node.agent.stop()?;
    let mut agent = Command::new("timeout");
    agent
        .arg("60")
        .arg(sluice_binary()?)
        .arg("run")
        .arg("--kubeconfig")
        .arg(path);
    agent.args([
        "--hostname-override",
        node.name(),
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    ]);
    let error = format!(
        "{:#}",
        node.output(&mut agent, "")
            .err()
            .context("it has ended well")?
    );
    ensure!(
        error.contains("ClusterIP of Service default/kubernetes"),
        "{error}"
    );
    Ok(())
}
