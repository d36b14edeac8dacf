//! Fills the record from the API objects as they change.

use serde_json::Value;

use super::super::workload::size_of;
use super::*;

/// The holder of a device that is having its health checked.
const CHECK: &str = "health-check";

impl Record {
    fn time_in(&self, field: &Value) -> Option<Time> {
        Some(self.time(field.as_str()?.parse().ok()?))
    }

    /// Takes in one change to an object. True if a pod or Claim has started or ended.
    pub fn note(&mut self, at: Time, plural: &str, object: &Value, is_gone: bool) -> bool {
        let (name, spec) = (text(&object["metadata"]["name"]), &object["spec"]);
        let gone = if is_gone { at } else { NEVER };
        match plural {
            "claims" if spec["repeat"].is_object() => {
                let starts = self.starts_of(spec);
                self.repeats.entry(name).or_insert(Repeat { starts, made: at, gone }).gone = gone;
            }
            "secrets" if object["type"] == "berth.dev/device" => {
                let (meta, keys) =
                    (&object["metadata"], object["data"].as_object().into_iter().flat_map(|all| all.keys()));
                let devices = keys.filter_map(|key| Some(key.rsplit_once('-')?.1.into())).collect();
                let (pool, owner) =
                    (text(&meta["labels"]["berth.dev/pool"]), self.name_of(&meta["ownerReferences"][0]));
                self.copies
                    .entry(text(&meta["uid"]))
                    .or_insert(SecretCopy { pool, owner, devices, made: at, gone })
                    .gone = gone;
            }
            "pods" | "claims" => return self.note_asker(at, plural == "claims", object, is_gone),
            "workloads" => self.note_workload(at, object, is_gone),
            "pools" => {
                let wants_reading = self.time_in(&object["status"]["outside"]["wantedAfter"]);
                self.pools.entry(name).or_insert_with(|| Pool::of(spec)).wants_reading = wants_reading;
            }
            "holds" => self.note_hold(at, object, is_gone),
            "pooltaints" => self.note_taint(at, object, gone),
            "readings" => {
                let mut hosts: BTreeMap<String, u32> =
                    serde_json::from_value(spec["hosts"].clone()).unwrap_or_default();
                let figures = number(&spec["issued"]).zip(number(&spec["allowance"]["seats"]));
                hosts.extend(figures.map(|(issued, allowed)| (DESKS.into(), issued - allowed)));
                self.readings.entry(name).or_default().set(at, hosts);
            }
            _ => {}
        }
        false
    }

    /// The first few, of a schedule that says every so many minutes.
    fn starts_of(&self, spec: &Value) -> Vec<Time> {
        let minutes = text(&spec["repeat"]["schedule"]).split(['/', ' ']).nth(1).and_then(|every| every.parse().ok());
        let (period, first) =
            (60 * minutes.unwrap_or(1_i64), text(&spec["notBefore"]).parse::<Timestamp>().unwrap_or_default());
        let starts = ((first.as_second() + period - 1) / period..).take(8).map(|count| count * period);
        starts.filter_map(|second| Some(self.time(Timestamp::from_second(second).ok()?))).collect()
    }

    fn name_of(&self, reference: &Value) -> String {
        let kept = format!("{KEPT_PREFIX}{}", text(&reference["name"]));
        let is_kept = self.askers.get(&kept).is_some_and(|claim| reference["uid"] == claim.uid);
        if is_kept { kept } else { text(&reference["name"]) }
    }

    fn note_hold(&mut self, at: Time, object: &Value, is_gone: bool) {
        let (uid, spec) = (text(&object["metadata"]["uid"]), &object["spec"]);
        let has_passed =
            |hold: &Hold| spec["holderKind"] == "Claim" && self.askers.get(&hold.holder).is_some_and(|it| !it.is_claim);
        let mut new = Hold::of(spec, at);
        if let Some(old) = self.holds.get(&uid).filter(|hold| has_passed(hold)).cloned() {
            self.holds.remove(&uid);
            self.holds.insert(format!("{uid} before"), Hold { released: at, gone: at, ..old });
            new.holder.insert_str(0, KEPT_PREFIX);
        } else if spec["holder"]["name"] == CHECK {
            new.holder = CHECK.into();
            self.askers.entry(CHECK.into()).or_insert_with(|| Asker::new(CHECK.into(), String::new()));
        }
        let hold = self.holds.entry(uid).or_insert(new);
        hold.gone = if is_gone { at } else { NEVER };
        mark(&mut hold.released, at, is_gone || spec["freeAt"].is_string());
    }

    fn note_taint(&mut self, at: Time, object: &Value, gone: Time) {
        let (pool, taint) = (text(&object["spec"]["pool"]), &object["spec"]["taint"]);
        let (from, model) = (self.time_in(&taint["window"]["start"]).unwrap_or(at), model_in(&taint["selector"]));
        let until = taint["window"]["seconds"].as_f64().map_or(NEVER, |seconds| from + seconds).min(gone);
        let listed = self.pools.get(&pool).into_iter().flat_map(|pool| &pool.devices);
        let selected = listed.filter(|(_, own)| *own == model).map(|(device, _)| device.clone());
        for device in if model.is_empty() { vec![text(&taint["device"])] } else { selected.collect() } {
            let key = format!("{} {device}", text(&object["metadata"]["name"]));
            self.taints.entry(key).or_insert(Taint { pool: pool.clone(), device, known: at, from, until }).until =
                until;
        }
    }

    fn note_workload(&mut self, at: Time, object: &Value, is_gone: bool) {
        let is_ready = object["status"]["admissionChecks"][0]["state"] == "Ready";
        for name in text(&object["metadata"]["annotations"][FIRST_PODS]).split(',') {
            let new = || Asker { name: name.into(), ..Asker::of_pod(&object["spec"]["podSets"][0]["template"], at) };
            let pod = self.askers.entry(name.into()).or_insert_with(new);
            mark(pod.let_through.get_or_insert(NEVER), at, is_ready);
            // No object says whether it was let through to preempt.
            let may_preempt = pod.wants.iter().any(|want| self.pools[&want.pool].preempts) || pod.claim.is_some();
            mark(&mut pod.marked, at, is_ready && may_preempt);
            let was_never_made = is_gone && pod.uid.is_empty();
            mark(&mut pod.stopped, at, was_never_made);
            mark(&mut pod.ended, at, was_never_made);
        }
    }

    fn note_asker(&mut self, at: Time, is_claim: bool, object: &Value, is_gone: bool) -> bool {
        let (meta, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
        let (begins, expires) = (self.time_in(&spec["notBefore"]), self.time_in(&status["expiresAt"]));
        let failed =
            self.askers.values().filter(|_| spec["keptFrom"].is_string()).find(|pod| spec["keptFrom"] == pod.uid);
        let made_for = failed.map_or_else(|| text(&meta["annotations"]["berth.dev/series"]), |pod| pod.name.clone());
        let name = format!("{}{}", if failed.is_some() { KEPT_PREFIX } else { "" }, text(&meta["name"]));
        let new = || if is_claim { Asker::of_claim(object, begins) } else { Asker::of_pod(object, at) };
        let asker = self.askers.entry(name.clone()).or_insert_with(|| Asker { name, made_for, ..new() });
        asker.uid = text(&meta["uid"]);
        let condition = |kind| items(&status["conditions"]).find(|each| each["type"] == kind).unwrap_or(&Value::Null);
        let before = [asker.started, asker.bound, asker.ended];
        if is_claim {
            mark(&mut asker.asked, at, spec["allocationMode"] == "Immediate" && spec["keptFrom"].is_null());
            mark(&mut asker.called_in, at, meta["annotations"]["berth.dev/end-reason"].is_string());
            mark(&mut asker.started, at, status["devices"][0].is_string());
            mark(&mut asker.stopped, at, condition("Allocated")["reason"] == "Expired");
            let is_certain = condition("Booked")["status"] == "True";
            asker.booked.set(at, is_certain.then(|| items(&status["bookedDevices"]).map(text).collect()));
            asker.expires.set(at, expires);
            mark(&mut asker.marked, at, status["preempting"] == true);
        } else {
            asker.node = text(&spec["nodeName"]);
            mark(&mut asker.marked, at, condition("berth.dev/Preempting")["status"] == "True");
            mark(&mut asker.bound, at, !asker.node.is_empty());
            mark(&mut asker.started, at, asker.bound <= at || meta["annotations"]["berth.dev/assigned-at"].is_string());
            if asker.started <= at {
                let is_given =
                    |want: &Want| meta["annotations"][format!("devices.berth.dev/{}", want.pool)].is_string();
                asker.wants.retain(|want| is_given(want) || !asker.alternatives.contains(want));
            }
            if let Some((_, ended)) = &mut asker.step {
                let mut containers = items(&status["containerStatuses"]);
                mark(
                    ended,
                    at,
                    containers.any(|each| each["name"] == "step" && each["state"]["terminated"].is_object()),
                );
            }
            asker.succeeded = status["phase"] == "Succeeded" && meta["deletionTimestamp"].is_null() || asker.succeeded;
            if condition("DisruptionTarget")["status"] == "True" {
                asker.disruption = text(&condition("DisruptionTarget")["reason"]);
            } else if status["phase"] == "Failed" && meta["deletionTimestamp"].is_null() {
                asker.keeps = text(&meta["annotations"]["berth.dev/keep-on-failure"]).parse().ok();
            }
        }
        asker.is_gone |= is_gone;
        mark(&mut asker.ended, at, is_gone || status["phase"] == "Succeeded" || status["phase"] == "Failed");
        mark(&mut asker.stopped, at, asker.ended <= at || meta["deletionTimestamp"].is_string());
        before != [asker.started, asker.bound, asker.ended]
    }

    /// Takes in what `berth status -o json` said.
    pub fn note_status(&mut self, at: Time, status: &Value) {
        for pool in items(&status["pools"]) {
            for row in items(&pool["waiting"]) {
                let (pool, name, place) = (text(&pool["name"]), text(&row["name"]), row["place"].as_u64());
                self.answers.push(Answer {
                    at,
                    pool,
                    name,
                    place,
                    keeps_units: row["setAside"].as_i64() > Some(0),
                    latest: self.time_in(&row["expectedStart"]["latest"]),
                });
            }
        }
    }
}

impl Pool {
    pub fn of(spec: &Value) -> Self {
        let listed = items(&spec["devices"]).map(|each| (text(&each["name"]), text(&each["attributes"]["model"])));
        let numbered = (0..number(&spec["capacity"]).unwrap_or(0)).map(|index| (index.to_string(), String::new()));
        let share = |each: &Value| {
            let (weight, guaranteed) = (number(&each["weight"]).unwrap_or(1), number(&each["guaranteed"]).unwrap_or(0));
            (text(&each["namespace"]) + &text(&each["team"]), Share { weight, guaranteed, most: number(&each["max"]) })
        };
        let rests = [&spec["releaseDelaySeconds"], &spec["reset"]["timeoutSeconds"]];
        Self {
            size: size_of(spec),
            devices: listed.chain(numbered).collect(),
            benches: items(&spec["devices"])
                .map(|each| (text(&each["name"]), text(&each["attributes"]["bench"])))
                .collect(),
            has_secrets: spec["secrets"].is_object(),
            per_node: spec["scope"] == "Node",
            assigns_first: spec["assign"] == "BeforeScheduling",
            per_host: spec["countPer"] == "Node",
            is_fair: spec["order"] == "FairShare",
            preempts: spec["preemption"] == "LowerPriority",
            has_outside: spec["outside"].is_object(),
            shares: items(&spec["shares"]).map(share).collect(),
            half_life: spec["halfLifeSeconds"].as_f64(),
            most_per_namespace: number(&spec["maxPerNamespace"]),
            limit: spec["maxHoldSeconds"].as_f64(),
            turnaround: rests.into_iter().filter_map(Value::as_f64).sum(),
            collect: spec["collectSeconds"].as_f64().unwrap_or(900.0),
            states_collect: spec["collectSeconds"].is_number(),
            min_run: spec["minRunSeconds"].as_f64().unwrap_or(0.0),
            wants_reading: None,
        }
    }
}

impl Asker {
    fn of_pod(pod: &Value, asked: Time) -> Self {
        let (meta, spec, notes) = (&pod["metadata"], &pod["spec"], &pod["metadata"]["annotations"]);
        let want = |ask: &str| {
            let (pool, count) = ask.split_once('=')?;
            let model = model_in(&notes[format!("select.berth.dev/{pool}")]);
            Some(Want { pool: pool.into(), count: count.parse().ok()?, model })
        };
        let gang_size = text(&notes["berth.dev/gang-size"]).parse().ok();
        let (units, mut keys) =
            (text(&notes["berth.dev/units"]), notes.as_object().into_iter().flat_map(|all| all.keys()));
        let choice = units.split(',').find(|entry| entry.contains('|'));
        Self {
            alternatives: choice.into_iter().flat_map(|entry| entry.split('|')).filter_map(want).collect(),
            step: keys.find_map(|key| Some((key.strip_prefix("until.berth.dev/")?.into(), NEVER))),
            priority: spec["priority"].as_i64().unwrap_or(0),
            wants: units.split([',', '|']).filter_map(want).collect(),
            same: notes["berth.dev/same"].is_string(),
            claim: notes["berth.dev/claims"].as_str().map(Into::into),
            gang: gang_size.map(|size| (text(&meta["ownerReferences"][0]["name"]), size)),
            pin: spec["nodeSelector"]["kubernetes.io/hostname"].as_str().map(Into::into),
            limit: text(&notes["berth.dev/hold-seconds"]).parse().ok(),
            grace: spec["terminationGracePeriodSeconds"].as_f64().unwrap_or(30.0),
            asked,
            ..Self::new(text(&meta["name"]), text(&meta["namespace"]))
        }
    }

    fn of_claim(claim: &Value, begins: Option<Time>) -> Self {
        let (meta, spec) = (&claim["metadata"], &claim["spec"]);
        let count = number(&spec["count"]).unwrap_or(1);
        Self {
            is_claim: true,
            wants: vec![Want { pool: text(&spec["pool"]), count, model: model_in(&spec["selector"]) }],
            limit: spec["holdSeconds"].as_f64(),
            same: spec["same"].is_array(),
            lapses: spec["lapseSeconds"].as_f64(),
            is_loan: spec["borrower"].is_string() || spec["keptFrom"].is_string(),
            part_of: spec["partOf"]["ask"].as_str().map(|ask| (text(&spec["partOf"]["name"]), ask.contains('|'))),
            begins,
            ..Self::new(text(&meta["name"]), text(&meta["namespace"]))
        }
    }
}

impl Hold {
    fn of(spec: &Value, taken: Time) -> Self {
        let holder = if spec["holderKind"] == "Node" { &spec["pods"][0] } else { &spec["holder"] };
        Self {
            pool: text(&spec["pool"]),
            node: text(&spec["nodeName"]),
            device: text(&spec["device"]),
            count: number(&spec["count"]).unwrap_or(1),
            holder: text(&holder["name"]),
            taken,
            released: NEVER,
            gone: NEVER,
        }
    }
}

/// Keeps the first time at which something was so.
fn mark(first: &mut Time, at: Time, is_so: bool) {
    if is_so {
        *first = first.min(at);
    }
}

fn model_in(selector: &Value) -> String {
    text(selector).trim_start_matches("model=").into()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
