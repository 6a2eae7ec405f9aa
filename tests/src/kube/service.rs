//! Builds a Service and its EndpointSlices.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU16, Ordering},
};

use serde_json::{Value, json};

use crate::{
    Family, Machine, Protocol, TARGET_PORT,
    address::{self, Addresses, CLUSTER_IPS, EXTERNAL_IPS, LOAD_BALANCER_IPS, Subnet},
};

/// The port of every Service. It differs from the backends', so the port is translated too.
pub const SERVICE_PORT: u16 = 80;

const FIRST_NODE_PORT: u16 = 30_000;
const NODE_PORTS: u16 = 2768;

/// A way in to a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frontend {
    ClusterIp,
    /// On the node with this index.
    NodePort(u8),
    ExternalIp,
    LoadBalancer,
}

impl Frontend {
    /// Those of a cluster with two nodes.
    pub const ALL: [Self; 5] = [
        Self::ClusterIp,
        Self::NodePort(0),
        Self::NodePort(1),
        Self::ExternalIp,
        Self::LoadBalancer,
    ];
}

/// A Service for both TCP and UDP. It has no effect until it is published.
#[derive(Clone)]
pub struct Service {
    name: String,
    /// Decides the addresses and the NodePort.
    serial: u16,
    families: Vec<Family>,
    port: u16,
    port_suffix: String,
    is_exposed: bool,
    backends: Vec<(Addresses, Option<String>)>,
    conditions: Value,
    spec: Vec<(&'static str, Value)>,
    annotations: Vec<(String, String)>,
    balancer: Option<Value>,
}

impl Service {
    /// A ClusterIP Service with no backends, at addresses that no earlier Service has had.
    pub fn new(name: &str, family: Family) -> Self {
        // The API server's own Service has the first address.
        static SERIAL: AtomicU16 = AtomicU16::new(10);
        Self {
            name: name.to_owned(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            families: vec![family],
            port: SERVICE_PORT,
            port_suffix: String::new(),
            is_exposed: false,
            backends: Vec::new(),
            conditions: json!({ "ready": true, "serving": true, "terminating": false }),
            spec: Vec::new(),
            annotations: Vec::new(),
            balancer: None,
        }
    }

    /// Adds a NodePort, an externalIP and a LoadBalancer IP.
    #[must_use]
    pub fn exposed(mut self) -> Self {
        self.is_exposed = true;
        self
    }

    /// Adds the other family, as the secondary one.
    #[must_use]
    pub fn dual_stack(mut self) -> Self {
        let primary = self.families[0];
        self.families = vec![primary, primary.pick(Family::V6, Family::V4)];
        self
    }

    /// Replaces the backends.
    #[must_use]
    pub fn backends(mut self, backends: &[&Machine]) -> Self {
        let addresses = backends.iter().map(|backend| backend.addresses());
        self.backends = addresses
            .map(|at| (at, address::node_hosting(at)))
            .collect();
        self
    }

    /// Moves the Service to a port with a new name, which no earlier slice matches.
    #[must_use]
    pub fn on_port(mut self, port: u16) -> Self {
        self.port = port;
        self.port_suffix = format!("-{port}");
        self
    }

    /// Sets a field of the `spec`.
    #[must_use]
    pub fn with(mut self, field: &'static str, value: impl Into<Value>) -> Self {
        self.spec.push((field, value.into()));
        self
    }

    /// Sets an annotation.
    #[must_use]
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.annotations.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Exposes the Service, with this as its one entry of `status.loadBalancer.ingress`.
    #[must_use]
    pub fn balanced_by(mut self, ingress: Value) -> Self {
        self.balancer = Some(ingress);
        self.exposed()
    }

    /// Marks every backend as terminating.
    #[must_use]
    pub fn terminating(mut self, serving: bool) -> Self {
        self.conditions = json!({ "ready": false, "serving": serving, "terminating": true });
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn cluster_ip(&self) -> SocketAddr {
        self.at(Frontend::ClusterIp)
    }

    /// The ClusterIP that the Service has, or would have, in each family.
    pub fn cluster_ips(&self) -> Addresses {
        CLUSTER_IPS.host(self.serial)
    }

    pub fn node_port(&self) -> u16 {
        FIRST_NODE_PORT + self.serial % NODE_PORTS
    }

    /// The address of a frontend, in the primary family.
    pub fn at(&self, frontend: Frontend) -> SocketAddr {
        self.at_in(frontend, self.families[0])
    }

    pub fn at_in(&self, frontend: Frontend, family: Family) -> SocketAddr {
        let (addresses, port) = match frontend {
            Frontend::ClusterIp => (CLUSTER_IPS.host(self.serial), self.port),
            Frontend::NodePort(node) => (address::of_node(node), self.node_port()),
            Frontend::ExternalIp => (EXTERNAL_IPS.host(self.serial), self.port),
            Frontend::LoadBalancer => (LOAD_BALANCER_IPS.host(self.serial), self.port),
        };
        SocketAddr::new(addresses.get(family), port)
    }

    /// The Service object.
    pub fn object(&self) -> Value {
        let ports = Protocol::BOTH.map(|protocol| {
            let mut port = self.port_entry(protocol, self.port);
            port["targetPort"] = TARGET_PORT.into();
            if self.is_exposed {
                port["nodePort"] = self.node_port().into();
            }
            port
        });
        let families: Vec<_> = self
            .families
            .iter()
            .map(|family| family.api_name())
            .collect();
        let cluster_ips = self.addresses_in(CLUSTER_IPS);
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": self.name, "namespace": "default" },
            "spec": {
                "type": if self.is_exposed { "LoadBalancer" } else { "ClusterIP" },
                "ipFamilyPolicy": if families.len() > 1 { "RequireDualStack" } else { "SingleStack" },
                "ipFamilies": families,
                "clusterIP": cluster_ips[0],
                "clusterIPs": cluster_ips,
                "ports": ports,
            },
        });
        if self.is_exposed {
            let ingress = self.addresses_in(LOAD_BALANCER_IPS).into_iter();
            let ingress: Value = ingress.map(|ip| json!({ "ip": ip })).collect();
            object["spec"]["externalIPs"] = self.addresses_in(EXTERNAL_IPS).into();
            object["status"] = json!({ "loadBalancer": { "ingress": ingress } });
        }
        if let Some(ingress) = &self.balancer {
            object["status"]["loadBalancer"]["ingress"] = json!([ingress]);
        }
        for (key, value) in &self.annotations {
            object["metadata"]["annotations"][key] = value.as_str().into();
        }
        for (field, value) in &self.spec {
            object["spec"][field] = value.clone();
        }
        object
    }

    /// The EndpointSlice objects, one for each family.
    pub fn slices(&self) -> Vec<Value> {
        self.families
            .iter()
            .map(|&family| self.slice(family))
            .collect()
    }

    pub fn slice(&self, family: Family) -> Value {
        let endpoints = self.backends.iter().map(|(addresses, node)| {
            let mut endpoint = json!({
                "addresses": [addresses.get(family)],
                "conditions": self.conditions,
            });
            if let Some(node) = node {
                endpoint["nodeName"] = node.as_str().into();
            }
            endpoint
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-{family}", self.name),
                "namespace": "default",
                "labels": { "kubernetes.io/service-name": self.name },
            },
            "addressType": family.api_name(),
            "ports": Protocol::BOTH.map(|protocol| self.port_entry(protocol, TARGET_PORT)),
            "endpoints": endpoints.collect::<Value>(),
        })
    }

    fn port_entry(&self, protocol: Protocol, port: u16) -> Value {
        let name = format!("{protocol}{}", self.port_suffix).to_lowercase();
        json!({ "name": name, "protocol": protocol.to_string(), "port": port })
    }

    fn addresses_in(&self, subnet: Subnet) -> Vec<String> {
        let addresses = subnet.host(self.serial);
        self.families
            .iter()
            .map(|&family| addresses.get(family).to_string())
            .collect()
    }
}
