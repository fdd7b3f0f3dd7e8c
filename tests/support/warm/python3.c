/* A lab node's python3. It hands a node program to node_server.py, and becomes the real PYTHON for all else. */

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

/* Node programs start as `-I ... -c SOURCE gpucoord-NAME`, and a teammate's gate as `-I ... PATH/gate.py NODE`.
   The commands that enter a lease must descend from their login, so the `entry` programs are never forked. */
static int may_fork(int count, char **words) {
    if (count < 4 || strcmp(words[1], "-I")) return 0;
    if (strcmp(words[count - 3], "-c")) return strstr(words[count - 2], "/gate.py") != NULL;
    return strstr(words[count - 1], "gpucoord-") && !strstr(words[count - 1], "entry");
}

static int is_taken(int line) {
    struct sockaddr_un server = {AF_UNIX, SERVER};
    int streams[] = {0, 1, 2};
    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof streams)]; } rights = {
        {.cmsg_len = CMSG_LEN(sizeof streams), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), streams, sizeof streams);
    struct iovec byte = {"", 1};
    struct msghdr request = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    char answer[16] = "";
    return !connect(line, (struct sockaddr *)&server, sizeof server) && sendmsg(line, &request, MSG_NOSIGNAL) > 0 &&
           read(line, answer, sizeof answer - 1) > 0 && !strcmp(answer, "taken");
}

int main(int count, char **words) {
    char *name = words[count - 1], answer[16] = "";
    int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (!may_fork(count, words) || !is_taken(line)) {
        execv(PYTHON, words);
        return 127;
    }
    memset(name, ' ', strlen(name)); /* A test that looks for the program must find only the fork. */
    for (int stream = 0; stream < 3; stream++) close(stream);
    if (read(line, answer, sizeof answer - 1) <= 0) return 1;
    int status = atoi(answer);
    if (WIFSIGNALED(status)) raise(WTERMSIG(status));
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
