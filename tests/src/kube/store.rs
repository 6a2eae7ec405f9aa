//! Where a cluster's objects live: in the API server, or in a folder of manifests.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use ureq::http::Method;

use super::api_server::ApiServer;
use crate::{Source, scratch};

/// An object's kind and name. Namespaced objects are all in `default`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    kind: String,
    name: String,
}

impl Key {
    pub fn of(object: &Value) -> Result<Self> {
        let text = |field: &Value| field.as_str().map(str::to_owned);
        Ok(Self {
            kind: text(&object["kind"]).context("an object without a kind")?,
            name: text(&object["metadata"]["name"]).context("an object without a name")?,
        })
    }

    fn collection(&self) -> Result<&'static str> {
        Ok(match self.kind.as_str() {
            "Node" => "/api/v1/nodes",
            "Service" => "/api/v1/namespaces/default/services",
            "EndpointSlice" => "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices",
            other => bail!("the lab does not know the URL of a {other}"),
        })
    }

    fn url(&self) -> Result<String> {
        Ok(format!("{}/{}", self.collection()?, self.name))
    }

    fn file_name(&self) -> String {
        format!("{}-{}.json", self.kind.to_lowercase(), self.name)
    }
}

enum Backing {
    Api(&'static ApiServer),
    Folder(PathBuf),
}

/// Dropping a store deletes its objects, since the next cluster has the same API server.
pub struct Store {
    backing: Backing,
    keys: Mutex<BTreeSet<Key>>,
}

impl Store {
    pub fn new(source: Source) -> Result<Self> {
        let backing = match source {
            Source::ApiServer => Backing::Api(ApiServer::shared()?),
            Source::Manifests => Backing::Folder(scratch("manifests")?),
        };
        Ok(Self {
            backing,
            keys: Mutex::default(),
        })
    }

    pub fn kubeconfig(&self) -> Option<&Path> {
        match self.backing {
            Backing::Api(server) => Some(server.kubeconfig()),
            Backing::Folder(_) => None,
        }
    }

    pub fn manifests(&self) -> Option<&Path> {
        match &self.backing {
            Backing::Api(_) => None,
            Backing::Folder(folder) => Some(folder),
        }
    }

    /// Creates or replaces an object, status and all.
    pub fn apply(&self, object: &Value) -> Result<()> {
        let (key, body) = (Key::of(object)?, object.to_string());
        let is_new = self.lock().insert(key.clone());
        match &self.backing {
            Backing::Api(server) => {
                if is_new {
                    server.request(Method::POST, key.collection()?, &body)?;
                } else {
                    server.request(Method::PUT, &key.url()?, &body)?;
                }
                if object.get("status").is_some() {
                    server.request(Method::PUT, &format!("{}/status", key.url()?), &body)?;
                }
            }
            Backing::Folder(folder) => {
                // No agent should see half a file.
                let draft = folder.with_extension("draft");
                fs::write(&draft, body)?;
                fs::rename(draft, folder.join(key.file_name()))?;
            }
        }
        Ok(())
    }

    pub fn delete(&self, key: &Key) -> Result<()> {
        match &self.backing {
            Backing::Api(server) => server.request(Method::DELETE, &key.url()?, "")?,
            Backing::Folder(folder) => fs::remove_file(folder.join(key.file_name()))?,
        }
        self.lock().remove(key);
        Ok(())
    }

    pub fn keys(&self) -> BTreeSet<Key> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeSet<Key>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        for key in self.keys() {
            // One that is gone, or was refused, must not keep the others alive.
            let _ = self.delete(&key);
        }
    }
}
