//! An API server in memory, with the behaviour that the protocol rests on: unique names, version
//! and UID preconditions, finalizers, and watches in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::sandbox::checker::History;

/// An object, or with no name a collection.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub plural: String,
    pub namespace: String,
    pub name: String,
}

pub struct Call {
    pub method: Method,
    pub key: Key,
    pub subresource: String,
    pub query: BTreeMap<String, String>,
    pub body: Value,
}

#[derive(Default)]
pub struct Api {
    objects: BTreeMap<Key, Value>,
    /// Each write's kind and watch event. A revision is a position here, counted from 1.
    pub log: Vec<(String, Bytes)>,
    /// Not a `watch` channel, which wakes its receivers in a random order.
    pub written: Arc<Notify>,
    pub history: History,
}

impl Key {
    pub fn new(plural: &str, namespace: &str, name: &str) -> Self {
        Self { plural: plural.into(), namespace: namespace.into(), name: name.into() }
    }
}

impl Call {
    pub fn parse(head: &http::request::Parts, body: &[u8]) -> Self {
        let path = head.uri.path();
        let mut segments: Vec<&str> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
        let namespace =
            if segments.len() > 2 && segments[0] == "namespaces" { segments.drain(..2).nth(1) } else { None };
        let segment = |index| segments.get(index).copied().unwrap_or_default();
        Self {
            method: head.method.clone(),
            key: Key::new(segment(0), namespace.unwrap_or_default(), segment(1)),
            subresource: segment(2).into(),
            query: url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }
}

impl Api {
    /// The reply, or the status of the refusal.
    pub fn handle(&mut self, Call { method, key, subresource, query, body }: Call) -> Result<Value, u16> {
        match method {
            Method::GET if key.name.is_empty() => {
                let label = query.get("labelSelector").and_then(|selector| selector.split_once('='));
                let selected =
                    |object: &&Value| label.is_none_or(|(key, value)| object["metadata"]["labels"][key] == value);
                let items: Vec<_> = self.all(&key.plural).filter(selected).filter(|pod| !has_ended(pod)).collect();
                Ok(json!({"metadata": {"resourceVersion": self.log.len().to_string()}, "items": items}))
            }
            Method::GET => self.get(&key).cloned().ok_or(404),
            Method::POST if key.plural == "events" => Ok(json!({})),
            Method::POST if key.plural == "selfsubjectaccessreviews" => Ok(json!({"status": {"allowed": true}})),
            Method::PATCH if body["spec"]["schedulingGates"][0]["$patch"] == "delete" => {
                self.patch(&key, json!({"metadata": body["metadata"], "spec": {"schedulingGates": null}}))
            }
            Method::POST if subresource == "binding" => {
                let pod = self.get(&key).ok_or(404_u16)?;
                let obstacles =
                    [&pod["spec"]["nodeName"], &pod["spec"]["schedulingGates"], &pod["metadata"]["deletionTimestamp"]];
                if obstacles.iter().any(|field| !field.is_null()) {
                    return Err(409);
                }
                self.patch(&key, json!({"metadata": body["metadata"], "spec": {"nodeName": body["target"]["name"]}}))
            }
            Method::POST => self.create(&key.plural, &key.namespace, body),
            Method::DELETE => {
                let uid = &body["preconditions"]["uid"];
                match self.get(&key) {
                    Some(object) if !uid.is_null() && object["metadata"]["uid"] != *uid => Err(409),
                    _ => self.delete(&key),
                }
            }
            _ => self.patch(&key, body),
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.objects.get(key)
    }

    pub fn all<'a>(&'a self, plural: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(move |(key, _)| key.plural == plural).map(|(_, object)| object)
    }

    pub fn create(&mut self, plural: &str, namespace: &str, mut object: Value) -> Result<Value, u16> {
        let key = Key::new(plural, namespace, object["metadata"]["name"].as_str().unwrap_or_default());
        if self.objects.contains_key(&key) {
            return Err(409);
        }
        let (uid, now) = (format!("uid-{}", self.log.len()), crate::clock::now());
        let metadata = json!({"namespace": namespace, "uid": uid, "generation": 1, "creationTimestamp": now});
        merge(&mut object["metadata"], metadata);
        Ok(self.store(key, object))
    }

    /// A merge patch, or a JSON patch that only sets fields.
    pub fn patch(&mut self, key: &Key, patch: Value) -> Result<Value, u16> {
        let old = self.get(key).ok_or(404_u16)?;
        let mut new = old.clone();
        if let Value::Array(steps) = patch {
            for mut step in steps {
                let path = step["path"].take();
                let fields = path.as_str().unwrap_or_default().split('/').skip(1);
                *fields.fold(&mut new, |parent, field| &mut parent[field]) = step["value"].take();
            }
        } else {
            merge(&mut new, patch);
        }
        if ["uid", "resourceVersion"].iter().any(|field| new["metadata"][field] != old["metadata"][field]) {
            return Err(409);
        } else if new == *old {
            return Ok(new);
        } else if new["spec"] != old["spec"] {
            new["metadata"]["generation"] = old["metadata"]["generation"].as_u64().map(|last| last + 1).into();
        }
        Ok(self.store(key.clone(), new))
    }

    pub fn delete(&mut self, key: &Key) -> Result<Value, u16> {
        self.patch(key, json!({"metadata": {"deletionTimestamp": jiff::Timestamp::UNIX_EPOCH}}))
    }

    fn store(&mut self, key: Key, mut object: Value) -> Value {
        let revision = self.log.len() as u64 + 1;
        object["metadata"]["resourceVersion"] = revision.to_string().into();
        let gone = !object["metadata"]["deletionTimestamp"].is_null() && object["metadata"]["finalizers"][0].is_null();
        match key.plural.as_str() {
            "pods" => self.history.add_pod(revision, &object, gone),
            "holds" => self.history.add_hold(revision, &object, gone),
            "pools" => self.history.judge(&object),
            _ => {}
        }
        // Berth's watch of pods selects those that have not ended.
        let change = if gone || has_ended(&object) { "DELETED" } else { "MODIFIED" };
        self.log.push((key.plural.clone(), format!("{{\"type\":\"{change}\",\"object\":{object}}}\n").into()));
        self.written.notify_waiters();
        if gone {
            self.objects.remove(&key)
        } else {
            self.objects.insert(key, object.clone())
        };
        object
    }
}

fn has_ended(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded"
}

fn merge(base: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else { return *base = patch };
    for (key, value) in fields {
        if !value.is_null() {
            merge(&mut base[key], value);
        } else if let Some(base) = base.as_object_mut() {
            base.remove(&key);
        }
    }
}
