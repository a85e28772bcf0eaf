package grpclimit_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"limitry"
	"limitry/grpclimit"
)

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

func TestAStreamIsSettledUnderItsOwnRules(t *testing.T) {
	registry, _ := loadRegistry("limit.tokens.rules = 'gcra 1/day'")
	tokens, key := registry.Limit("tokens"), limitry.Text("acme")
	rule := limitry.Rule("fixed-window 1000/month anchor 2026-08-15")
	interceptor := grpclimit.Stream(tokens,
		grpclimit.WithKey(func(grpclimit.Call) (limitry.Key, bool) { return key, true }),
		grpclimit.WithRules(func(grpclimit.Call) limitry.Rule { return rule }),
		grpclimit.WithCost(func(grpclimit.Call) uint64 { return 600 }))
	openStream := func() codes.Code {
		return status.Code(interceptor(nil, streamWithContext{ctx: t.Context()}, &grpc.StreamServerInfo{}, func(_ any, stream grpc.ServerStream) error {
			grpclimit.AdmissionFromContext(stream.Context()).Settle(tokens, 250)
			return nil
		}))
	}
	for index, expected := range []codes.Code{codes.OK, codes.OK, codes.ResourceExhausted} {
		if actual := openStream(); actual != expected {
			t.Errorf("stream %d has the code %v, expected %v", index, actual, expected)
		}
	}
	if used := must(must(tokens.WithRules(rule)).Usage(t.Context(), key))[0].Used; used != 500 {
		t.Errorf("%d tokens are used, expected 500", used)
	}
	rule = "fixed-window 5/fortnite"
	if actual := openStream(); actual != codes.Internal {
		t.Errorf("invalid rules give the code %v, expected Internal", actual)
	}
}
