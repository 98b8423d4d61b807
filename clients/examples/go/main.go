// Two ranks create a channel over gRPC, publish a region on it, and destroy it.
// docs/reference/grpc.md says how to build this.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"flag"
	"fmt"
	"log"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "ranklink/v1"
)

const worldSize = 2

func main() {
	runDir := flag.String("run-dir", "/run/ranklink", "the daemon's run directory")
	flag.Parse()
	log.SetFlags(0)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	plain := grpc.WithTransportCredentials(insecure.NewCredentials())
	conn := must(grpc.NewClient("unix:"+*runDir+"/api.sock", plain))
	defer conn.Close()
	jobs, channels := pb.NewJobServiceClient(conn), pb.NewChannelServiceClient(conn)

	// A caller that has not attached needs a secret, which keeps others out of its job.
	secret := make([]byte, 16)
	must(rand.Read(secret))

	// Join and CreateChannels wait for the other rank, so the two ranks call at once.
	var leases [worldSize]string
	var ends [worldSize]*pb.Channel
	var both sync.WaitGroup
	for rank := uint32(0); rank < worldSize; rank++ {
		both.Add(1)
		go func(rank uint32) {
			defer both.Done()
			leases[rank] = must(jobs.Join(ctx, &pb.JoinRequest{
				Job: "go-example", Secret: hex.EncodeToString(secret), Rank: rank, WorldSize: worldSize,
			})).Lease
			ends[rank] = must(channels.CreateChannels(ctx, &pb.CreateChannelsRequest{
				Lease: leases[rank], Channels: []*pb.ChannelSpec{{Peer: 1 - rank, Tag: "weights"}},
			})).Channels[0].Channel
		}(rank)
	}
	both.Wait()
	fmt.Println("created", ends[0].Name)

	listAtRank1 := func() []*pb.Channel {
		return must(channels.ListChannels(ctx, &pb.ListChannelsRequest{Lease: leases[1]})).Channels
	}

	inbox := &pb.Region{Name: "inbox", Nbytes: 4096, Token: 7}
	must(channels.UpdateMemory(ctx, &pb.UpdateMemoryRequest{
		Lease: leases[0], Updates: []*pb.MemoryUpdate{{ChannelId: ends[0].Id, Add: []*pb.Region{inbox}}},
	}))
	seen := listAtRank1()[0].RemoteRegions[0]
	fmt.Printf("rank 1 sees %s, of %d bytes\n", seen.Name, seen.Nbytes)

	must(channels.DestroyChannels(ctx, &pb.DestroyChannelsRequest{
		Lease: leases[0], ChannelIds: []string{ends[0].Id},
	}))
	fmt.Printf("destroyed it; rank 1 has %d channels\n", len(listAtRank1()))

	for _, lease := range leases {
		must(jobs.Leave(ctx, &pb.LeaveRequest{Lease: lease}))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
