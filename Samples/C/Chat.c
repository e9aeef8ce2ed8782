// A streamed answer. Usage: sample-c-chat [MODEL]

#include <keel.h>
#include <stdio.h>
#include <stdlib.h>

#include "Check.h"

int main(int argc, char** argv) {
    const char* const folder = argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct";
    const char* const request =
        "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}]}";

    KeelService* service;
    KeelReply* reply;
    check(keelServiceLoad(folder, NULL, NULL, NULL, &service));
    check(keelServiceSubmit(service, request, NULL, &reply));

    KeelReplyPart part = KEEL_INIT(KeelReplyPart);
    while (!part.isComplete) {
        check(keelReplyNext(reply, -1, &part));
        fwrite(part.text, 1, part.textSize, stdout);
        fflush(stdout);
    }
    printf("\n");

    keelReplyDestroy(reply);
    keelServiceDestroy(service);
    return EXIT_SUCCESS;
}
