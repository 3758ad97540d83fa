umask 077
new="req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30"
openssl $new -subj /CN=authority -keyout ca.key -out ca.pem
openssl $new -subj /CN=localhost -keyout tls.key -out tls.pem -CA ca.pem -CAkey ca.key \
    -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
export FEDLEDGER_CA=ca.pem FEDLEDGER_TLS_CERTIFICATE=tls.pem FEDLEDGER_TLS_KEY=tls.key
start() { fedledger "${@:2}" --parent $$ > "$1.log" 2>&1 & echo $! > "$1.pid"; }
ready() {
    until grep -qs "listening on" "$1.log"; do
        kill -0 "$(cat "$1.pid")" || { cat "$1.log"; return 1; }
        sleep 0.1
    done
}
port() { case $1 in north) echo 8701;; south) echo 8702;; east) echo 8703;; west) echo 8704;; esac; }
at() { fedledger "${@:3}" --node "https://localhost:$(port "$1")" --token-file "$1/$2.token"; }
start chain chain --dir chain --port 8545
for party in north south east west hub; do
    mkdir $party
    openssl rand -hex 24 > $party/password
    fedledger key $party/keystore.json --name $party --password-file $party/password > $party.card
done
ready chain
fedledger deploy north.card south.card east.card --hub-card hub.card \
    --rpc https://localhost:8545 --rpc-token-file chain/token --hub-url https://localhost:8600
start hub hub --consortium consortium.json --dir hub --port 8600
for bank in north south east west; do
    cp consortium.json $bank/
    start $bank node --dir $bank --password-file $bank/password --port "$(port $bank)"
done
for part in hub north south east west; do ready $part; done
at north admin token issue ana --role trainer --out north/ana.token
at north admin token issue ravi --role approver --out north/ravi.token
at west admin member apply west
at north ravi member admit west.card
at south admin member admit west.card
python - <<'END'
from pathlib import Path
from fedledger.demo.simulator import simulate

made = simulate(4, cards=800, days=30)
Path("task.toml").write_text(made.task.to_toml())
for bank, rows in zip(["north", "south", "east", "west"], made.banks):
    rows.write_csv(f"{bank}/cards.csv")
END
for bank in north south east west; do at $bank admin data register cards $bank/cards.csv; done
at north ana agreement propose fraud --task task.toml --max-rounds 12 --days 180
at north ravi agreement text 1 | tee agreement.txt
digest=$(sed -n 's/^Digest: //p' agreement.txt)
at north ravi agreement sign 1 --dataset cards --digest "$digest"
for bank in south east west; do at $bank admin agreement sign 1 --dataset cards --digest "$digest"; done
at north ana round propose 1 --set trees=20
at north ana round propose 1 --set trees=30 --set depth=4
at north ana evaluation run fraud 1
three_vote() { at north ravi "$@" && at south admin "$@" && at east admin "$@"; }
three_vote model promote fraud 1
three_vote model promote fraud 2
three_vote model roll-back fraud --to 1
at west admin model decisions fraud
at north admin token issue payments --role scorer --out north/payments.token
curl -sS -w '\n' --fail-with-body --cacert ca.pem https://localhost:8701/v1/score \
    -H @<(echo "Authorization: Bearer $(cat north/payments.token)") \
    -d '{"reasons": 2, "transactions": [{"time": "2026-02-01 03:10:00", "card": "card-000005",
         "amount": 347.86, "category": "electronics", "channel": "online", "distance_km": null}]}'
three_vote member remove west
at west admin serving list --json
at north ravi model evidence fraud --out evidence.zip
id=$(python -c 'import json; print(json.load(open("south/consortium.json"))["id"])')
fedledger verify evidence.zip --consortium "$id"
at north admin audit --person ravi
kill $(cat ./*.pid)
wait
